"""A copied or pickled sampler goes on as the original does."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

import surekern as sk
from helpers.arrays import randn
from helpers.checks import assert_same_bits

SLOTS = [6, 1, 4, 3]
every_way = pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda sampler: pickle.loads(pickle.dumps(sampler))],
    ids=["copy", "deepcopy", "pickle"],
)


class Named(sk.Sampler):
    def __init__(self, name):
        super().__init__(2)
        self.name = name


def forcing(token, device):
    logits = torch.full((len(SLOTS), 50), -torch.inf, device=device)
    logits[:, token] = 0
    return logits


def halfway(device):
    """Three slots share a seed, each with its stream, and two tokens have decayed every top_p.

    stored/sampler_v1.pickle is this on the CPU, as the first release with pickles wrote it. Never rewrite it.
    """
    sampler = sk.Sampler(8, device)
    decay = {"top_p_decay": 0.9, "top_p_min": 0.25, "top_p_reset_id": 7}
    sampler.setup(SLOTS[:3], top_p=[0.9, 1.0, 0.8], temperature=1.5, seed=2**64 - 5, step=2**63, **decay)
    sampler.setup(SLOTS[3:], top_k=20, min_p=0.01, seed=[11], **decay)
    for _ in range(2):
        sampler.sample(forcing(0, device), SLOTS)
    return sampler


def assert_go_on_alike(one, other, device):
    """One runs to the end before the other starts, so they cannot share a state."""
    steps = [randn(1, 50, device=device).expand(len(SLOTS), -1) for _ in range(12)]
    steps[6] = forcing(7, device)  # back to the first top_p
    found = []
    for sampler in (one, other):
        draws = [part for logits in steps for part in sampler.sample(logits, SLOTS, logprobs="filtered")]
        found.append((tuple(draws), {name: each.tolist() for name, each in sampler.inspect(SLOTS).items()}))
    assert_same_bits(found[0][0], found[1][0])
    assert found[0][1] == found[1][1]


@pytest.mark.sanitize
@every_way
def test_a_copy_goes_on_with_the_same_draws(duplicate, device):
    original = halfway(device)
    made = duplicate(original)
    assert_go_on_alike(made, original, device)
    with pytest.raises(ValueError, match="a slot that has been set up"):
        made.sample(randn(1, 50, device=device), [0])
    made.setup([7], seed=1)
    with pytest.raises(ValueError, match="a slot that has been set up"):
        original.inspect([7])


@every_way
def test_a_new_sampler_and_a_subclass(duplicate):
    made = duplicate(Named("draft"))
    assert (type(made), made.name) == (Named, "draft")
    with pytest.raises(ValueError, match="from 0 to 1"):
        made.setup([2])


def test_a_pickle_does_not_grow_with_unused_slots():
    assert len(pickle.dumps(sk.Sampler(2**16))) < 500


def test_the_first_stored_version_loads():
    stored = pickle.loads((Path(__file__).parent / "stored" / "sampler_v1.pickle").read_bytes())
    assert stored.inspect(SLOTS)["step"].tolist() == [2**63 + 2] * 3 + [2]
    assert stored.inspect(SLOTS)["top_p"].tolist() == pytest.approx([0.729, 0.81, 0.648, 0.81])
    assert_go_on_alike(stored, halfway("cpu"), "cpu")


@pytest.mark.sanitize
def test_a_later_or_damaged_pickle_is_refused():
    stored = halfway("cpu").__getstate__()
    for change, message in [
        ({"version": 2}, "has version 2, but this release of surekern reads up to 1"),
        ({"max_slots": 4}, "slots.* from 0 to 3"),
        ({"settings": stored["settings"] | {"top_p": [2.0] * 4}}, "top_p of slot 1 must be from 0 to 1"),
        ({"settings": stored["settings"] | {"stream": [0]}}, "one value a slot"),
    ]:
        with pytest.raises(ValueError, match=message):
            sk.Sampler.__new__(sk.Sampler).__setstate__(stored | change)
