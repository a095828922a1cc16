from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import Poisoned
from helpers.attention_inputs import SIZES, draw_options, every_alignment, inputs
from helpers.checks import assert_same_bits, check_attention


def packed(q_tokens, k_tokens, *heads, **where):
    return [tensor[0] for tensor in inputs(1, q_tokens, k_tokens, *heads, **where)]


def offsets(lengths):
    return list(accumulate(lengths, initial=0))


def check_packed(*args, **options):
    return check_attention(*args, name="varlen_attention", **options)


@every_alignment
@pytest.mark.parametrize("size", [64, 128, 256])
def test_lengths_around_the_tiles(causal, size, device, dtype):
    bounds = offsets([1, 0, 63, 64, 65, 127, 0, 0, 128, 129, 192, 385])
    q, k, v = packed(bounds[-1], bounds[-1], 2, 1, size, device=device, dtype=dtype)
    check_packed(q, k, v, torch.tensor(bounds, device=device, dtype=torch.int32), causal=causal)


@pytest.mark.sanitize
def test_sequences_without_queries_and_unused_tokens(device):
    q, k, v = packed(300, 16, 2, 2, 64, device=device, dtype=torch.float16)
    q[5:], k[:3], v[:3], k[8:], v[8:] = [torch.nan] * 5
    out, lse = check_packed(q, k, v, [0, 0, 5, 5], [0, 3, 8, 12], sinks=[0.0, 1.0])
    assert out[:5].isfinite().all()
    assert not out[5:].any()
    assert lse[5:].isneginf().all()


@pytest.mark.sanitize
def test_one_sequence_of_nan_leaves_its_neighbours_alone(device):
    q, k, v = packed(400, 400, 2, 1, 128, device=device, dtype=torch.bfloat16)
    bounds = [0, 150, 170, 400]
    clean = sk.varlen_attention(q, k, v, bounds)
    q[150:170], k[150:170], v[150:170] = [torch.nan] * 3
    out = sk.varlen_attention(q, k, v, bounds)
    assert_same_bits((out[:150], out[170:]), (clean[:150], clean[170:]))


@pytest.mark.parametrize(("bounds", "tokens"), [([0], 0), ([0], 5), ([0, 0, 0], 0)], ids=str)
def test_nothing_to_attend_to(bounds, tokens, device, dtype):
    check_packed(*packed(tokens, tokens, 2, 1, 64, device=device, dtype=dtype), bounds)


def test_queries_but_no_keys(device, dtype):
    out, _ = check_packed(*packed(9, 0, 2, 1, 64, device=device, dtype=dtype), [0, 4, 9], [0, 0, 0])
    assert not out.any()


def test_more_sequences_than_a_grid_axis(device, dtype):
    q, k, v = packed(66000, 66000, 1, 1, 8, device=device, dtype=dtype)
    assert_same_bits(sk.varlen_attention(q, k, v, torch.arange(66001, device=device)), v)


@pytest.mark.parametrize("hint", [0, 1, 192, 10**12])
def test_a_wrong_hint_does_no_harm(hint, device, dtype):
    q, k, v = packed(700, 700, 2, 2, 64, device=device, dtype=dtype)
    check_packed(q, k, v, [0, 100, 700], max_seqlen_q=hint, causal=True)


@settings(max_examples=30)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 260), st.integers(0, 300)), min_size=1, max_size=5),
    spare=st.integers(0, 140),
    sizes=st.sampled_from(SIZES),
    data=st.data(),
)
def test_any_mix_of_lengths_and_options(lengths, spare, sizes, data, device, dtype):
    q_bounds, k_bounds = (offsets(each) for each in zip(*lengths, strict=True))
    q, k, v = packed(q_bounds[-1] + spare, k_bounds[-1] + spare, 4, 2, *sizes, device=device, dtype=dtype)
    q[q_bounds[-1] :], k[k_bounds[-1] :], v[k_bounds[-1] :] = [torch.nan] * 3
    check_packed(q, k, v, q_bounds, k_bounds, **draw_options(data, 4, device))


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ([1, 4, 8], r"\[0\] is 1, but must be 0"),
        ([0, 5, 4], r"\[2\] is 4, but must be from the offset before it, 5, to \w's number of tokens, 8"),
        ([0, 4, 9], r"\[2\] is 9, but must be from the offset before it, 4, to \w's number of tokens, 8"),
    ],
)
def test_bad_offsets_are_refused(bounds, message, device):
    q, k, v = packed(8, 8, 1, 1, 16, device=device)
    with pytest.raises(ValueError, match="^varlen_attention: cu_seqlens_q" + message):
        sk.varlen_attention(q, k, v, torch.tensor(bounds) if device == "cpu" else bounds)
    with pytest.raises(ValueError, match="^varlen_attention: cu_seqlens_k" + message):
        sk.varlen_attention(q, k, v, [0, 4, 8], bounds)


def test_refusals_name_the_cause(device):
    q, k, v = packed(8, 6, 1, 1, 16, device=device)
    with pytest.raises(ValueError, match=r"cu_seqlens_q\[2\] is 8, .* k's number of tokens, 6"):
        sk.varlen_attention(q, k, v, [0, 4, 8])
    with pytest.raises(
        ValueError, match=r"cu_seqlens_k has shape \(2,\), but cu_seqlens_q's shape is \(3,\)"
    ):
        sk.varlen_attention(q, k, v, [0, 4, 8], [0, 6])
    with pytest.raises(ValueError, match=r"cu_seqlens_q has shape \(0,\), but must be \(sequences \+ 1,\)"):
        sk.varlen_attention(q, k, v, [])
    with pytest.raises(
        ValueError, match=r"q has shape \(1, 8, 1, 16\), but must be \(tokens, heads, head size\)"
    ):
        sk.varlen_attention(q[None], k, v, [0, 4])
    with pytest.raises(ValueError, match="max_seqlen_q is -1, but must be at least 0"):
        sk.varlen_attention(q, k, v, [0, 4], max_seqlen_q=-1)


@pytest.mark.sanitize
@pytest.mark.parametrize("device", ["cuda", "cuda-portable", "cuda-general"], indirect=True)
def test_bad_offsets_on_a_gpu_stay_in_bounds(device):
    q, k, v = packed(300, 300, 2, 1, 64, device=device, dtype=torch.float16)
    good = torch.tensor([0, 100, 200, 250, 300], device=device)
    for bad in ([0, 100, -7, 2**40, 300], [299, 3, 301, -(2**63), 2**63 - 1], [5, 4, 3, 2, 1]):
        bad = torch.tensor(bad, device=device)
        for bounds in ((bad, good), (bad, bad), (good, bad)):
            out = Poisoned(q)
            sk.varlen_attention(q, k, v, *bounds, causal=True, out=out.array)
            assert out.margins_are_intact()
        assert out.array[100:].isnan().all()
