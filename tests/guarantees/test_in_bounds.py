"""No call reads or writes outside its arrays and scratch, whatever its index arrays hold."""

from contextlib import suppress

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import randn
from helpers.both_passes import Call, every_function
from helpers.cases import CASES, array_arguments, every_case
from helpers.checks import assert_same_bits
from helpers.dlpack_descriptors import int64s
from helpers.guard_pages import between_unmapped_pages, is_readable
from helpers.relocation import beside_unmapped_page, moved_to, scattered

both_ends = pytest.mark.parametrize("at_end", [False, True], ids=["start", "end"])
GARBAGE = [
    -(2**63),
    -(2**32),
    -(2**31),
    -5,
    -1,
    0,
    1,
    17,
    100,
    999,
    2**16,
    2**31 - 1,
    2**31,
    2**32 + 1,
    2**63 - 1,
]


def test_the_pages_are_unmapped(device):
    memory = between_unmapped_pages(1, device)
    edges = (-1, 0, len(memory) - 1, len(memory))
    assert [is_readable(memory.data_ptr() + edge, device) for edge in edges] == [False, True, True, False]


def test_a_write_beside_an_array_is_noticed(device, monkeypatch):
    monkeypatch.setattr(
        "helpers.relocation.int64s", lambda strides: int64s([stride + 1 for stride in strides])
    )
    with (
        moved_to(beside_unmapped_page(False), poison=1),
        pytest.raises(AssertionError, match="beside an array"),
    ):
        sk.rms_norm(randn(2, 8, device=device))


@every_case
@both_ends
def test_arrays_may_touch_an_unmapped_page(case, at_end, device, dtype):
    call = Call.of(case, device, dtype)
    with moved_to(beside_unmapped_page(at_end)):
        found = call.run()
    assert_same_bits(found, call.run())


@every_function
@both_ends
@settings(max_examples=15)
@given(random=st.randoms(use_true_random=True))
def test_so_may_arrays_of_any_size(name, at_end, device, random):
    torch.manual_seed(0)
    call = Call.varied(name, random, device)
    note(call)
    with moved_to(beside_unmapped_page(at_end)):
        found = call.run()
    call.assert_right(found)


def with_garbage(indices, random):
    share = random.choice([0.3, 1.0])
    values = [
        random.choice(GARBAGE) if random.random() < share else value for value in indices.flatten().tolist()
    ]
    garbage = torch.tensor(values, dtype=torch.int64).view(indices.shape)
    return garbage.to(indices.device, random.choice([torch.int32, torch.int64]))


def index_arrays(args, kwargs):
    places = [place for place in array_arguments(args, kwargs) if place[1] != "allowed"]  # any bits are sound
    return [
        (container, key) for container, key in places if container[key].dtype in (torch.int32, torch.int64)
    ]


def refusal(device):
    """The CPU sees the values, and refuses most."""
    return suppress(*[ValueError] * (device == "cpu"))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "name", dict.fromkeys(case.name for case in CASES if index_arrays(*case.arguments("cpu")))
)
@given(random=st.randoms(use_true_random=True))
def test_garbage_in_index_arrays_stays_in_bounds(name, device, random):
    call = Call.varied(name, random, device)
    note(call)
    expected, sound = call.run(), []
    for container, key in index_arrays(call.args, call.kwargs):
        sound.append((container, key, container[key]))
        container[key] = with_garbage(container[key], random)
        placement = random.choice(
            [beside_unmapped_page(True), beside_unmapped_page(False), scattered(random)]
        )
        with moved_to(placement), refusal(device):
            call.run()
        container[key] = random.choice([sound[-1][2], container[key]])
    for container, key, indices in sound:
        container[key] = indices
    assert_same_bits(call.run(), expected)


@both_ends
def test_garbage_in_a_samplers_slots_stays_in_bounds(at_end, device):
    logits, sampler = randn(len(GARBAGE), 1001, device=device), sk.Sampler(16, device)
    sampler.setup([0, 1], temperature=0.0)
    slots = torch.tensor(GARBAGE, device=device)
    tokens = torch.full_like(slots, -1)
    with moved_to(beside_unmapped_page(at_end)), refusal(device):
        sampler.sample(logits, slots, out=tokens)
    is_drawn = ((slots == 0) | (slots == 1)) & (device == "cuda")
    assert torch.equal(tokens, torch.where(is_drawn, logits.argmax(-1), -1))
