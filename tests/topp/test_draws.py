import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import randn
from helpers.checks import assert_same_bits, reference
from helpers.draws import FILTERS, fits


def assert_drawn_exactly(tokens, logits, **settings):
    """Also that these draws would have exposed a cut one token off, either way."""
    probs = reference("filtered_probs", logits, **settings)
    assert fits(tokens, probs)
    kept, temperature = np.count_nonzero(probs), settings.get("temperature", 1)
    if kept < len(probs):
        for moved in (kept - 1, kept + 1):
            assert not fits(tokens, reference("filtered_probs", logits, temperature=temperature, top_k=moved))


@pytest.mark.parametrize(
    "settings",
    # The last is so narrow that most draws end in selection.
    [*FILTERS, {"top_p": 0.03, "temperature": 30.0}],
    ids=str,
)
def test_a_million_draws_follow_the_filtered_distribution(settings, device):
    vocabulary = 1000 if device == "cuda" else 420 if settings.get("top_k", 0) > 100 else 100
    logits = (randn(vocabulary, device=device) * 6).round().bfloat16() / 4  # with heavy ties
    assert_drawn_exactly(sk.sample(logits.expand(1_000_000, -1), **settings, seed=11), logits, **settings)


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_draws_from_a_real_sized_vocabulary(settings, device):
    logits = (-1.5 * torch.arange(1, 128257).log())[torch.randperm(128256)].to(device, torch.bfloat16)
    if settings.get("temperature"):
        logits *= settings["temperature"]
    probs = reference("filtered_probs", logits, **settings)
    assert not settings or probs[probs > 0].min() >= 1e-3
    steps = torch.arange(20_000, device=device)
    tokens = sk.sample(logits.expand(len(steps), -1), **settings, seed=torch.full_like(steps, 5), step=steps)
    assert_drawn_exactly(tokens, logits, **settings)


@pytest.mark.parametrize("vocabulary", [50000, 600000])
def test_a_flat_row_is_drawn_evenly(vocabulary, device):
    draws, kept = 20_000 if device == "cuda" else 1000, vocabulary // 4 * 3
    tokens = sk.sample(torch.zeros(vocabulary, device=device).expand(draws, -1), top_p=0.75, seed=3).cpu()
    assert 0 <= tokens.min() <= tokens.max() < kept
    for classes in (tokens * 20 // kept, tokens % 20):
        assert fits(classes, np.full(20, 0.05))


def test_the_reference_draws_from_its_distribution():
    logits = torch.randn(12)
    tokens = reference("sample", logits.expand(3000, -1), top_p=0.8, seed=1)
    assert_drawn_exactly(tokens, logits, top_p=0.8)


@pytest.mark.parametrize("vocabulary", [300, 140000])
@pytest.mark.parametrize("top_k", [0, 50, 3000])
def test_tokens_move_with_their_rows_and_seeds(vocabulary, top_k, device, dtype):
    """On a GPU these batches share a row among 1, 2, 4 and 8 blocks."""
    logits, seeds = randn(100, vocabulary, device=device, dtype=dtype), torch.arange(100, device=device) * 977
    settings = {"top_k": top_k, "top_p": 0.6, "step": 9, "logprobs": "raw"}
    tokens, logprobs = sk.sample(logits, **settings, seed=seeds)
    for size in (60, 25, 9):
        order = torch.randperm(100)[:size].to(device)
        assert_same_bits(
            sk.sample(logits[order], **settings, seed=seeds[order]), (tokens[order], logprobs[order])
        )
    assert_same_bits(sk.sample(logits[7], **settings, seed=7 * 977), (tokens[7], logprobs[7]))


def test_a_graph_draws_the_tokens_of_its_step(cuda):
    logits, step = randn(3, 50000, device=cuda), torch.zeros((), device=cuda, dtype=torch.int64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = sk.sample(logits, top_p=0.9, seed=7, step=step)
        step += 1
    for count in range(3):
        graph.replay()
        assert_same_bits(tokens, sk.sample(logits, top_p=0.9, seed=7, step=count))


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
