import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import randn
from helpers.checks import assert_close, assert_same_bits, reference, run

SETTINGS = [
    {},
    {"temperature": 0.0},
    {"temperature": 0.6, "top_p": 0.8},
    {"top_k": 40, "top_p": 0.9},
    {"temperature": 1.7, "top_k": 600, "min_p": 0.05},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "+".join(settings) or "none")
@pytest.mark.parametrize("vocabulary", [1, 1000, 70001])
def test_logprobs_are_those_of_the_drawn_token(settings, vocabulary, device, dtype):
    logits = randn(5, vocabulary, device=device, dtype=dtype, scale=3)
    tokens = sk.sample(logits, **settings, seed=2)
    distributions = {
        "raw": logits.double().log_softmax(-1),
        "filtered": sk.filtered_probs(logits, **settings).double().log(),
    }
    for kind, expected in distributions.items():
        drawn, logprobs = run("sample", logits, **settings, seed=2, logprobs=kind)
        assert_same_bits(drawn, tokens)
        assert_close(logprobs, expected.gather(-1, tokens[:, None])[:, 0].cpu())


def test_logprobs_of_odd_rows(device):
    inf = torch.inf
    logits = torch.tensor([[0, torch.nan, 0], [-inf] * 3, [inf, 1, inf], [-inf, 3e38, -3e38]], device=device)
    for kind in ("raw", "filtered"):
        logprobs = sk.sample(logits, temperature=0.5, seed=1, logprobs=kind)[1]
        assert_close(logprobs, [np.nan, np.nan, np.log(0.5), 0])


def test_a_raw_logprob_may_be_as_low_as_a_float(device):
    logits = torch.tensor([0, -3e38], device=device).expand(64, 2)
    tokens, logprobs = sk.sample(logits, temperature=3e38, seed=1, logprobs="raw")
    assert tokens.any()
    assert_close(logprobs, np.where(tokens.cpu(), -3e38, 0))


def test_the_reference_gives_both_kinds():
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    for kind, probability in (("raw", 0.4), ("filtered", 1)):
        tokens, logprobs = reference("sample", logits, top_k=2, top_p=0.5, logprobs=kind)
        assert (tokens.item(), logprobs.item()) == (3, pytest.approx(np.log(probability)))


def test_bad_logprobs_arguments_are_refused(device):
    logits = randn(2, 9, device=device)
    with pytest.raises(ValueError, match="sample: logprobs is 'all', but must be None"):
        sk.sample(logits, logprobs="all")
    with pytest.raises(TypeError, match="sample: logprobs is True, but must be None"):
        sk.sample(logits, logprobs=True)
    with pytest.raises(TypeError, match=r"with logprobs it must be \(tokens, logprobs\)"):
        sk.sample(logits, logprobs="raw", out=torch.empty(2, device=device, dtype=torch.int64))
