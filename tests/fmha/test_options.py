"""Windows, left padding, soft-capping, ALiBi, sinks and masks."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import FLOATS, LAYOUTS, randn
from helpers.attention_inputs import (
    SIZES,
    draw_mask,
    draw_options,
    every_alignment,
    inputs,
    with_nan_before,
    with_nan_past,
)
from helpers.checks import assert_close, assert_same_bits, check_attention


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(
    "window", [(0, 0), (127, 0), (128, 5), (None, 130), (333, -1), (2**63 - 1,) * 2], ids=str
)
def test_windows(window, size, device, dtype):
    check_attention(*inputs(1, 300, 520, 2, 1, size, device=device, dtype=dtype), window=window)


def test_a_sliding_window_of_four_is_three_to_the_left(device, dtype):
    q = torch.zeros(1, 64, 1, 64, device=device, dtype=dtype)
    one_hot = torch.eye(64, device=device, dtype=dtype)[None, :, None]
    weights = sk.attention(q, q, one_hot, window=(3, 0))[0, :, 0]
    assert weights[10].nonzero().flatten().tolist() == [7, 8, 9, 10]
    assert (weights[10, 7:11] == 0.25).all()


def test_causal_narrows_a_window(device, dtype):
    q, k, v = inputs(1, 90, 90, 1, 1, 64, device=device, dtype=dtype)
    assert_same_bits(sk.attention(q, k, v, window=(9, 9), causal=True), sk.attention(q, k, v, window=(9, 0)))


@pytest.mark.sanitize
@pytest.mark.parametrize("size", [64, 256])
def test_keys_outside_every_window_may_be_nan(size, device):
    q, k, v = inputs(1, 70, 600, 2, 1, size, device=device, dtype=torch.bfloat16)
    k, v = (with_nan_past(with_nan_before(x, [400 - 150]), [400 + 69 + 11]) for x in (k, v))
    for batch_invariant in (False, True):
        out, _ = check_attention(q, k, v, q_offset=400, window=(150, 10), batch_invariant=batch_invariant)
        assert not out.isnan().any()


@pytest.mark.parametrize("q_offset", [2**63 - 1, -(2**63), 2**40], ids=str)
def test_a_far_offset_and_a_far_window_do_not_overflow(q_offset, device, dtype):
    q, k, v = inputs(1, 20, 50, 1, 1, 64, device=device, dtype=dtype)
    reach = abs(q_offset) - 10
    check_attention(q, k, v, q_offset=q_offset, window=(reach, None) if q_offset > 0 else (None, reach))


@every_alignment
def test_left_padding_may_be_nan(causal, device, dtype):
    q, k, v = inputs(5, 140, 300, 2, 1, 128, device=device, dtype=dtype)
    starts, ends = [0, 1, 129, 290, 300], [300, 257, 300, 280, 300]
    k, v = (with_nan_past(with_nan_before(x, starts), ends) for x in (k, v))
    out, _ = check_attention(q, k, v, kv_starts=starts, kv_lens=ends, causal=causal)
    assert not out.isnan().any()
    assert not out[3:].any()


@pytest.mark.parametrize("softcap", [1e-3, 1.0, 50.0, 1e30])
@pytest.mark.parametrize("scale", [0.5, -0.1])
def test_soft_capping(softcap, scale, device, dtype):
    q, k, v = inputs(1, 70, 200, 2, 2, 64, device=device, dtype=dtype)
    check_attention(q, k, v, softcap=softcap, scale=scale, causal=True)


@pytest.mark.parametrize("largest", [0.3, 0.59, 0.61, 3.0])
def test_soft_capping_of_scores_near_the_cap(largest, device, dtype):
    """`largest` is the highest score over the cap. Long rows of small ones take a polynomial on Hopper."""
    q, k, v = inputs(1, 40, 900, 1, 1, 128, device=device, dtype=dtype)
    products = q[0, :, 0].float() @ k[0, :, 0].float().T
    check_attention(q, k, v, softcap=20.0, scale=20 * largest / float(products.abs().max()))


def test_a_soft_cap_of_zero_is_off(device, dtype):
    q, k, v = inputs(1, 20, 20, 1, 1, 64, device=device, dtype=dtype)
    assert_same_bits(sk.attention(q, k, v, softcap=0), sk.attention(q, k, v))


@every_alignment
@pytest.mark.parametrize("slope_dtype", FLOATS, ids=str)
def test_alibi_is_a_mask_of_distances(causal, slope_dtype, device, dtype):
    q, k, v = inputs(2, 150, 400, 4, 2, 64, device=device, dtype=dtype)
    slopes = torch.tensor([0.5, 2**-4, 2**-8, -(2**-7)], device=device, dtype=slope_dtype)
    out, _ = check_attention(q, k, v, alibi_slopes=slopes, causal=causal, q_offset=100)
    distances = (torch.arange(150)[:, None] + 100 - torch.arange(400)).abs().to(device)
    mask = -slopes.float()[:, None, None] * distances
    by_mask = sk.attention(q, k, v, mask=mask, causal=causal, q_offset=100)
    assert_close(out, by_mask.double().cpu(), atol=4 * torch.finfo(dtype).eps)


def test_a_sink_is_a_key_whose_value_is_zero(device, dtype):
    q, k, v = inputs(1, 40, 90, 4, 2, 64, device=device, dtype=dtype)
    sinks = [-torch.inf, -200.0, 3.0, 200.0]
    out, lse = check_attention(q, k, v, sinks=sinks)
    k, v = (torch.cat([x, torch.zeros_like(x[:, :1])], 1) for x in (k, v))
    mask = torch.zeros(4, 1, 91, device=device)
    mask[:, 0, -1] = torch.tensor(sinks)
    by_mask = sk.attention(q, k, v, mask=mask, return_lse=True)
    assert_close(out, by_mask[0].double().cpu(), atol=torch.finfo(dtype).eps)
    assert_close(lse, by_mask[1].cpu(), atol=1e-4)


def test_a_query_with_no_key_keeps_its_sink(device, dtype):
    q, k, v = inputs(2, 300, 1, 2, 1, 64, device=device, dtype=dtype)
    out, lse = check_attention(q, k, v, causal=True, sinks=[1.5, -2.0], q_lens=[300, 7])
    assert not out[0, :299].any()
    assert (lse[0, :299] == torch.tensor([1.5, -2.0], device=device)).all()
    assert lse[1, 7:].isneginf().all()


@pytest.mark.parametrize("shape", [(), (70,), (40, 70), (2, 1, 1, 70), (4, 40, 1), (2, 4, 40, 70)], ids=str)
@pytest.mark.parametrize("mask_dtype", [torch.bool, *FLOATS], ids=str)
def test_masks_broadcast(shape, mask_dtype, device, dtype):
    hidden = torch.rand(shape) < 0.3
    mask = (
        ~hidden
        if mask_dtype == torch.bool
        else torch.randn(shape).masked_fill(hidden, -torch.inf).to(mask_dtype)
    )
    q, k, v = inputs(2, 40, 70, 4, 2, 64, device=device, dtype=dtype)
    check_attention(q, k, v, mask=mask.to(device), causal=len(shape) == 4, kv_lens=[70, 61])


@pytest.mark.sanitize
@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo(torch.float32).min], ids=str)
def test_a_mask_with_whole_tiles_hidden_or_clear(hidden, device):
    q, k, v = inputs(2, 400, 530, 1, 1, 128, device=device, dtype=torch.bfloat16)
    queries, keys = torch.arange(400, device=device)[:, None], torch.arange(530, device=device)
    attends = torch.stack([keys <= queries + 130, (keys >= queries - 140) & (keys < 401)])[:, None]
    attends[0, 0, 399, 7] = False  # one hole in a run
    check_attention(q, k, v, mask=attends if hidden is None else torch.where(attends, 0, hidden))


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32], ids=str)
def test_a_masked_key_may_overflow_its_score(mask_dtype, device):
    q, k, v = inputs(1, 9, 200, 1, 1, 64, device=device, dtype=torch.bfloat16)
    q, k[0, 3] = q.abs() + 1, 3e38
    attends = torch.arange(200, device=device) != 3
    mask = attends if mask_dtype == torch.bool else torch.where(attends, 0, -torch.inf)
    assert check_attention(q, k, v, mask=mask)[0].isfinite().all()


def test_what_padding_holds_changes_no_bit(device, dtype):
    q, k, v = inputs(1, 128, 1024, 1, 1, 128, device=device, dtype=dtype)
    for options in ({}, {"softcap": 50.0}, {"alibi_slopes": [0.01]}):
        results = []
        for padding in (0, 1e4, torch.nan):
            q[:, 100:], k[:, 1000:], v[:, 1000:] = [padding] * 3
            results.append(sk.attention(q, k, v, q_lens=[100], kv_lens=[1000], return_lse=True, **options))
        assert_same_bits(results[1], results[0])
        assert_same_bits(results[2], results[0])


def test_a_row_that_is_all_the_lowest_finite_float_is_uniform(device, dtype):
    q, k, v = inputs(1, 8, 300, 1, 1, 64, device=device, dtype=dtype)
    mask = torch.full((8, 300), torch.finfo(torch.float32).min, device=device).triu()
    out, _ = check_attention(q, k, v, mask=mask)
    assert_close(out[0, 0], v[0].double().mean(0).cpu(), atol=torch.finfo(dtype).eps)


@given(
    q_length=st.integers(1, 300),
    k_length=st.integers(1, 400),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2), (18, 1)]),
    sizes=st.sampled_from([*SIZES, (264, 16)]),
    data=st.data(),
)
def test_any_mix_of_shapes_options_and_layouts(q_length, k_length, heads, sizes, data, device, dtype):
    q, k, v = inputs(2, q_length, k_length, *heads, *sizes, device=device, dtype=dtype)
    options = draw_options(data, heads[0], device) if data.draw(st.booleans()) else {}
    options["q_offset"] = data.draw(st.none() | st.integers(-310, 410))
    options["batch_invariant"] = data.draw(st.sampled_from([False, False, True]))
    if data.draw(st.booleans()):
        options["q_lens"] = data.draw(st.tuples(*[st.integers(0, q_length)] * 2))
        options["kv_lens"] = data.draw(st.tuples(*[st.integers(0, k_length)] * 2))
        q, k, v = with_nan_past(q, options["q_lens"]), *(with_nan_past(x, options["kv_lens"]) for x in (k, v))
    if data.draw(st.booleans()):
        options["kv_starts"] = data.draw(st.tuples(*[st.integers(0, k_length)] * 2))
        k, v = (with_nan_before(x, options["kv_starts"]) for x in (k, v))
    if data.draw(st.sampled_from([False, False, True])):
        mask = draw_mask(data, 2, heads[0], q_length, k_length, device)
        options["mask"] = mask if mask.dtype == torch.bool else data.draw(st.sampled_from(LAYOUTS))(mask)
    if data.draw(st.booleans()):
        q, k, v = (data.draw(st.sampled_from(LAYOUTS))(tensor) for tensor in (q, k, v))
    check_attention(q, k, v, **options)


def test_numpy_numbers_serve_as_options():
    q = randn(1, 9, 1, 8, device="cpu")
    expected = sk.attention(q, q, q, window=(2, 1), softcap=1.5)
    assert_same_bits(
        sk.attention(q, q, q, window=[np.int64(2), np.int32(1)], softcap=np.float32(1.5)), expected
    )


def test_bad_options_are_refused(device):
    q, k, v = inputs(2, 8, 8, 4, 2, 16, device=device)
    refusals = [
        (TypeError, {"window": 4096}, r"window is 4096, but must be a pair .* write \(4095, 0\)"),
        (TypeError, {"window": (1, 2, 3)}, r"window is \(1, 2, 3\), but must be a pair"),
        (TypeError, {"window": (1.5, 0)}, r"window\[0\] is of type float, but must be an integer"),
        (ValueError, {"window": (0, 2**63)}, r"window\[1\] is \d+, but must fit in 64 bits"),
        (ValueError, {"softcap": -1}, "softcap is -1, but must be finite and at least 0"),
        (ValueError, {"softcap": torch.nan}, "softcap is nan, but must be finite"),
        (ValueError, {"sinks": [0.0, 1.0]}, r"sinks has shape \(2,\), but q has 4 heads"),
        (ValueError, {"alibi_slopes": q[0, 0, :3, 0]}, r"alibi_slopes has shape \(3,\), but q has 4 heads"),
        (ValueError, {"kv_starts": [0, 9]}, r"kv_starts\[1\] is 9, but must be from 0 to 8"),
        (ValueError, {"kv_lens": [8, 5], "window": (2, 2)}, "kv_lens alone is ambiguous"),
        (ValueError, {"kv_lens": [8, 5], "alibi_slopes": [0.1] * 4}, "kv_lens alone is ambiguous"),
    ]
    for error, options, message in refusals:
        with pytest.raises(error, match="^attention: " + message):
            sk.attention(q, k, v, **options)
