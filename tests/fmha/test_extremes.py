"""The largest values, and sums so long that a tensor core's truncation would show."""

import math

import pytest
import torch

import surekern as sk
from helpers.arrays import randn
from helpers.attention_inputs import inputs
from helpers.checks import assert_close, assert_same_bits
from helpers.gradients import gradients

LONG = 2**20


@pytest.mark.parametrize("queries", [3, 200])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}], ids=["plain", "options"])
@pytest.mark.parametrize("value", [65504, -65504])
def test_the_largest_values_do_not_overflow_under_spiky_scores(value, options, size, queries, device):
    q, k, v = inputs(4, queries, 700, 4, 2, size, device=device, dtype=torch.float16)
    out = sk.attention(q * 8, k, v.fill_(value), **options)
    # A weight's own rounding may leave the number just below.
    assert ((out == value) | (out == math.copysign(65472, value))).all()
    assert (out == value).float().mean() > 0.8


def test_an_infinite_value_stays_infinite(device):
    q, k, v = inputs(1, 200, 300, 1, 1, 64, device=device, dtype=torch.float16)
    v[0, 7, 0, 5] = torch.inf
    assert sk.attention(q, k, v)[..., 5].isposinf().all()


def repeated(length, *shape, scale, dtype, device):
    """The same 1021 rows again and again, as (1, length, ...)."""
    rows = randn(1021, *shape, device=device, dtype=dtype, scale=scale)
    return rows[torch.arange(length, device=device) % len(rows)][None]


def exact_attention(q, k, v):
    """Of one head, on the arrays' device."""
    q, k, v = (array[0, :, 0].double() for array in (q, k, v))
    return (torch.softmax(q @ k.T / q.shape[-1] ** 0.5, -1) @ v).cpu()[None, :, None]


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}], ids=["plain", "options"])
@pytest.mark.parametrize(("narrow", "keys"), [(torch.float16, LONG), (torch.bfloat16, 4 * LONG)], ids=str)
def test_a_long_sum_does_not_drift(narrow, keys, options, device):
    size, where = 8 if device == "cpu" else 64, {"device": device, "dtype": narrow}
    q, k = randn(1, 20, 1, size, scale=0.3, **where), repeated(keys, 1, size, scale=1, **where)
    v = 1.1 + repeated(keys, 1, size, scale=0.01, **where)
    expected = exact_attention(q, k, v)
    for batch in (1,) if device == "cpu" else (1, 132):  # with many, the keys are not split
        out = sk.attention(*(array.expand(batch, -1, -1, -1) for array in (q, k, v)), **options)
        assert_close(out, expected.expand_as(out), atol=0)


def test_nor_does_one_in_decoding(cuda):
    """So many sequences share the keys that each is one range."""
    where = {"device": cuda, "dtype": torch.float16}
    q, k = randn(1, 1, 1, 64, scale=0.3, **where), repeated(LONG, 1, 64, scale=1, **where)
    v = 1.1 + repeated(LONG, 1, 64, scale=0.01, **where)
    out = sk.attention(*(array.expand(1100, -1, -1, -1) for array in (q, k, v)))
    assert_close(out, exact_attention(q, k, v).expand_as(out), atol=0)


@pytest.mark.parametrize(
    ("batch", "queries"), [(1, 150), (66, 150), (1100, 1)], ids=["parts", "tiles", "decoding"]
)
@pytest.mark.parametrize("rising", [False, True], ids=["falling", "rising"])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("device", ["cuda", "cuda-portable", "cuda-smallest"], indirect=True)
def test_the_runs_of_a_long_sum_follow_the_highest_score(size, rising, batch, queries, device):
    q, k, v = inputs(1, queries, 50000, 1, 1, size, device=device, dtype=torch.float16)
    q[..., 0], k[0, :, 0, 0] = size**0.5, torch.linspace(0, 12 if rising else -12, 50000)
    v += torch.linspace(-4, 4, 50000, device=device)[:, None, None]
    out = sk.attention(*(array.expand(batch, -1, -1, -1) for array in (q, k, v)))
    assert_close(out, exact_attention(q, k, v).expand_as(out), atol=1e-3)


@pytest.mark.parametrize("window", [None, (20000, 0)], ids=str)
def test_the_runs_of_a_long_sum_keep_invariance(window, device):
    q, k, v = inputs(1, 400, 33000, 1, 1, 64, device=device, dtype=torch.float16)
    options = {"causal": True, "window": window, "batch_invariant": True}
    whole = sk.attention(q * 3, k, v + 1, **options)
    for begin, end in [(0, 100), (100, 169), (169, 400)]:  # key 32768 is query 168's own
        keys = slice(33000 - 400 + end)
        part = sk.attention(q[:, begin:end] * 3, k[:, keys], v[:, keys] + 1, **options)
        assert_same_bits(part, whole[:, begin:end])


@pytest.mark.parametrize("long", ["queries", "keys"])
def test_a_long_sum_of_gradients_does_not_drift(long, device):
    size, where = 8 if device == "cpu" else 64, {"device": device, "dtype": torch.float16}
    lengths = (LONG, 64) if long == "queries" else (20, LONG)
    q, k = (repeated(length, 1, size, scale=0.3, **where) for length in lengths)
    # Every term of the gradient of v, or of q, then has one sign.
    v, change = k.clone(), torch.full_like(q, 1 / 16 if long == "queries" else 1024)
    found = gradients(sk.attention, [q, k, v], {}, [change])
    exact = gradients(exact_attention, [q.double(), k.double(), v.double()], {}, [change.cpu()])
    number = 2 if long == "queries" else 0
    assert_close(found[number], exact[number].cpu(), rtol=2 * torch.finfo(torch.float16).eps, atol=0)
