"""top_logprobs and token_logprobs"""

import pytest
import torch

import surekern as sk
from helpers.arrays import randn
from helpers.checks import assert_close, assert_same_bits, check

KINDS = {
    "normal": lambda noise: 3 * noise,
    "ties": torch.round,
    "all equal": torch.zeros_like,
    "few finite": lambda noise: noise.masked_fill(noise < noise.topk(9).values[..., -1:], -torch.inf),
    "rising": lambda noise: noise.sort().values,
    "infinite": lambda noise: noise.masked_fill(noise > 3, torch.inf),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("vocabulary", [512, 50257])
def test_the_highest_and_their_ranks(kind, vocabulary, device, dtype):
    # On the CPU, because initcheck reports the topk of PyTorch itself.
    logits = KINDS[kind](randn(3, vocabulary, device="cpu")).to(device, dtype)
    for n in (1, 20, 256, 512):
        ids, logprobs = check("top_logprobs", logits, n)
        of_tokens, ranks = check("token_logprobs", logits, ids[:, -1])
        assert_same_bits(of_tokens, logprobs[:, -1])
        assert ranks.tolist() == [n] * 3
    check("token_logprobs", logits, torch.tensor([0, vocabulary // 2, vocabulary - 1], device=device))


def test_they_are_pytorchs_and_samples(device):
    logits = randn(40, 151936, device=device, scale=3)
    expected = logits.double().log_softmax(-1).topk(20)
    ids, logprobs = sk.top_logprobs(logits, 20)
    assert_close(logprobs, expected.values.cpu().numpy())
    assert torch.equal(logits.gather(-1, ids), logits.gather(-1, expected.indices))
    assert_same_bits(sk.sample(logits, temperature=0), ids[:, 0])
    tokens, raw = sk.sample(logits, seed=1, logprobs="raw")
    assert_same_bits(sk.token_logprobs(logits, tokens)[0], raw)


def test_a_row_has_the_same_bits_among_any_number_of_rows(device):
    """On a GPU, a few rows more than whole waves get a launch of their own."""
    logits = randn(300 if device == "cuda" else 40, 70000, device=device, dtype=torch.bfloat16, scale=3)
    seeds, tokens = (
        torch.arange(len(logits), device=device),
        torch.randint(70000, logits.shape[:1]).to(device),
    )

    def results(rows):
        drawn = sk.sample(logits[rows], top_p=0.9, seed=seeds[rows], logprobs="raw")
        return *drawn, *sk.top_logprobs(logits[rows], 7), *sk.token_logprobs(logits[rows], tokens[rows])

    expected = results(slice(None))
    for count in (1, 20, 109, 115, 133, 150, 190, 265):
        assert_same_bits(results(slice(count)), tuple(each[:count] for each in expected))


def test_rows_without_a_distribution_and_padding(device):
    logits = randn(4, 300, device=device)
    logits[0, 5], logits[1] = torch.nan, -torch.inf
    ids, _ = check("top_logprobs", logits, 3)
    assert (ids < 0).all(-1).tolist() == [True, True, False, False]
    assert check("token_logprobs", logits, [1, 1, -100, int(ids[3, 1])])[1].tolist() == [-1, -1, -1, 2]


@pytest.mark.parametrize(("vocabulary", "n"), [(10, 11), (1000, 513), (10, -1), (10, 2**62)])
def test_an_n_out_of_range_is_refused(vocabulary, n, device):
    with pytest.raises(
        ValueError, match=f"^top_logprobs: .*n is {n}, (but must be from 0 to 512|more than the vocabulary)"
    ):
        sk.top_logprobs(randn(2, vocabulary, device=device), n)


def test_a_token_past_the_vocabulary(device):
    logits = randn(2, 10, device=device)
    with pytest.raises(ValueError, match=r"^token_logprobs: tokens\[1\] is 10, but must be under"):
        sk.token_logprobs(logits, [3, 10])
    if device == "cuda":
        check("token_logprobs", logits, torch.tensor([3, 10], device=device))
