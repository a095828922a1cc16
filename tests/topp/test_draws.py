import numpy as np
import pytest
import torch
from scipy import stats

import surekern as sk
from support import assert_same_bits, randn, reference, to_numpy


def assert_drawn_from(tokens, probs):
    counts = np.bincount(to_numpy(tokens), minlength=len(probs))
    assert not counts[probs == 0].any()
    # Pearson's test needs a few expected draws in each class, so rare tokens share one.
    classes = np.where(probs * len(tokens) >= 10, np.arange(len(probs)), probs.argmax())
    observed, expected = np.bincount(classes, counts), np.bincount(classes, probs) * len(tokens)
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_p": 0.9},
        {"top_p": 0.3, "temperature": 1.5},
        {"top_p": 0.004, "temperature": 30.0},  # so narrow that most draws end in selection
        {"top_k": 17},
        {"top_k": 200, "top_p": 0.7, "min_p": 0.05},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(settings, device):
    logits = randn(1000, device=device, dtype=torch.bfloat16)
    tokens = sk.sample(logits.expand(1_000_000 if device == "cuda" else 40_000, -1), **settings, seed=11)
    assert_drawn_from(tokens, reference("filtered_probs", logits, **settings))


def test_draws_from_a_real_sized_vocabulary(device):
    logits = (-1.5 * torch.arange(1, 128257).log())[torch.randperm(128256)].to(device)
    steps = torch.arange(20_000 if device == "cuda" else 4000, device=device)
    tokens = sk.sample(logits.expand(len(steps), -1), top_p=0.9, seed=torch.full_like(steps, 5), step=steps)
    assert_drawn_from(tokens, reference("filtered_probs", logits, top_p=0.9))


def test_the_reference_draws_from_its_distribution():
    logits = torch.randn(12)
    tokens = reference("sample", logits.expand(3000, -1), top_p=0.8, seed=1)
    assert_drawn_from(tokens, reference("filtered_probs", logits, top_p=0.8))


@pytest.mark.parametrize("vocabulary", [300, 32000])
def test_tokens_move_with_their_rows_and_seeds(vocabulary, device, dtype):
    logits, seeds = randn(200, vocabulary, device=device, dtype=dtype), torch.arange(200, device=device) * 977
    tokens = sk.sample(logits, top_p=0.6, seed=seeds, step=9)
    order = torch.randperm(200)[:40].to(device)
    assert_same_bits(sk.sample(logits[order], top_p=0.6, seed=seeds[order], step=9), tokens[order])
    for row in (0, 7, 199):
        assert sk.sample(logits[row], top_p=0.6, seed=row * 977, step=9) == tokens[row]


def test_one_seed_gives_each_row_its_own_stream(device):
    logits = torch.zeros(64, 100000, device=device)
    tokens = sk.sample(logits, seed=4)
    assert len(tokens.unique()) > 60
    assert sk.sample(logits, seed=[4] * 64).tolist() == [tokens[0]] * 64
    assert_same_bits(sk.sample(logits.view(8, 8, -1), seed=4).flatten(), tokens)


def test_all_64_bits_of_seed_and_step_count(device):
    logits = torch.zeros(4, 100000, device=device)
    counters = [0, 1, 2**32, 2**63, 2**64 - 1]
    draws = {
        tuple(sk.sample(logits, seed=seed, step=step).tolist()) for seed in counters for step in counters
    }
    assert len(draws) == 25
    minus_one = torch.tensor(-1, dtype=torch.int32, device=device)
    assert_same_bits(
        sk.sample(logits, seed=minus_one, step=minus_one), sk.sample(logits, seed=2**64 - 1, step=-1)
    )


def test_no_seed_follows_the_frameworks_generator(device):
    logits = torch.zeros(4, 100000, device=device)
    torch.manual_seed(3)
    first, second = sk.sample(logits), sk.sample(logits)
    torch.manual_seed(3)
    assert_same_bits(sk.sample(logits), first)
    assert not torch.equal(first, second)


def test_tokens_may_be_int32(device):
    logits = randn(6, 100, device=device)
    out = torch.full((6, 2), -7, dtype=torch.int32, device=device)
    sk.sample(logits, temperature=0, out=out[:, 0])
    assert out.tolist() == [[token, -7] for token in logits.argmax(-1).tolist()]
