"""None is a setting's default."""

import inspect

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import as_tuple, randn, to_numpy
from helpers.checks import assert_same_bits, reference

FILTERS = {"temperature": 0.5, "top_k": 3, "top_p": 0.4, "min_p": 0.3}
PENALTIES = {"repetition_penalty": 2.0, "presence_penalty": 1.0, "frequency_penalty": 0.5, "prompt_lens": 1}
ROWS = 16
# The logits' shape, the other arguments, and a value other than the default for each setting.
CALLS = {
    "sample": ((ROWS, 40), {"seed": 3, "logprobs": "filtered"}, FILTERS | {"step": 9}),
    "filtered_probs": ((ROWS, 40), {}, FILTERS),
    "verify_draft": ((ROWS, 2, 40), {"draft": [[5]] * ROWS, "seed": 3}, FILTERS | {"step": 9}),
    "process_logits": ((ROWS, 40), {"tokens": [[1, 2, 2]] * ROWS}, PENALTIES),
}
every_function = pytest.mark.parametrize("name", CALLS)


def spellings(function, settings):
    """Pairs of keywords that mean the same: with None, and without."""
    parameters = inspect.signature(function).parameters
    yield dict.fromkeys(settings), {}
    for name, value in settings.items():
        default = parameters[name].default or 0
        yield {name: [None, value] * (ROWS // 2)}, {name: [default, value] * (ROWS // 2)}


@every_function
def test_eagerly_and_in_the_reference(name, device):
    shape, others, settings = CALLS[name]
    function, logits = getattr(sk, name), randn(*shape, device=device)
    for with_none, without in spellings(function, settings):
        assert_same_bits(function(logits, **others, **with_none), function(logits, **others, **without))
        np.testing.assert_equal(*(reference(name, logits, **others, **each) for each in (with_none, without)))


@every_function
def test_compiled(name, device):
    torch.compiler.reset()
    shape, others, settings = CALLS[name]
    function, logits = getattr(sk, name), randn(*shape, device=device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for with_none, without in list(spellings(function, settings))[:2]:
        assert_same_bits(compiled(logits, **others, **with_none), function(logits, **others, **without))


@every_function
def test_in_jax(name):
    jax = pytest.importorskip("jax", reason="the jax extra is not installed")
    shape, others, settings = CALLS[name]
    function, logits = getattr(sk, name), randn(*shape, device="cpu")
    for with_none, without in list(spellings(function, settings))[:2]:
        traced = jax.jit(lambda x, given=with_none: function(x, **others, **given))
        found = as_tuple(traced(jax.numpy.asarray(to_numpy(logits))))
        expected = as_tuple(function(jax.numpy.asarray(to_numpy(logits)), **others, **without))
        np.testing.assert_equal(*(list(map(np.asarray, each)) for each in (found, expected)))


def test_in_a_samplers_setup(device):
    settings = FILTERS | {"step": 9, "top_p_decay": 0.5, "top_p_min": 0.1, "top_p_reset_id": 4}
    for pair in spellings(sk.Sampler.setup, settings):
        samplers = [sk.Sampler(ROWS, device) for _ in pair]
        for sampler, keywords in zip(samplers, pair, strict=True):
            sampler.setup(range(ROWS), seed=1, **keywords)
        np.testing.assert_equal(*(sampler.inspect(range(ROWS)) for sampler in samplers))


def test_a_sampler_draws_the_seeds_that_are_none(device):
    sampler = sk.Sampler(3, device)
    sampler.setup([0, 1, 2], seed=[None, 5, None])
    seeds = sampler.inspect([0, 1, 2])["seed"].tolist()
    assert seeds[1] == 5
    assert len(set(seeds)) == 3


def test_none_is_no_token_and_no_seed_of_a_row(device):
    logits = randn(2, 40, device=device)
    with pytest.raises(TypeError, match="seed holds a value of type NoneType"):
        sk.sample(logits, seed=[1, None])
    with pytest.raises(TypeError, match="tokens holds a value of type NoneType"):
        sk.process_logits(logits, tokens=[[1], [None]])
