"""`attention` with a few queries over a long dense cache, which a GPU splits among its blocks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surekern as sk
from helpers.attention_inputs import SIZES, draw_mask, draw_options, inputs, with_nan_before, with_nan_past
from helpers.checks import assert_same_bits, check_attention


@settings(max_examples=25)
@given(
    queries=st.integers(1, 16),
    keys=st.integers(128, 1500),
    heads=st.sampled_from([(1, 1), (8, 2), (7, 1), (24, 2)]),
    sizes=st.sampled_from(SIZES),
    data=st.data(),
)
def test_any_lengths_and_options(queries, keys, heads, sizes, data, device, dtype):
    q, k, v = inputs(3, queries, keys, *heads, *sizes, device=device, dtype=dtype)
    options = draw_options(data, heads[0], device)
    for name, most in (("q_lens", queries), ("kv_lens", keys), ("kv_starts", keys // 2), ("q_offset", keys)):
        if data.draw(st.booleans()):
            options[name] = data.draw(st.lists(st.integers(0, most), min_size=3, max_size=3))
    if data.draw(st.booleans()):
        options["mask"] = draw_mask(data, 3, heads[0], queries, keys, device)
    for cache in (k, v):
        with_nan_before(with_nan_past(cache, options.get("kv_lens", [])), options.get("kv_starts", []))
    check_attention(with_nan_past(q, options.get("q_lens", [])), k, v, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("queries", [1, 6, 16])
def test_a_split_sequence_repeats(queries, device):
    q, k, v = inputs(2, queries, 1100, 8, 2, 128, device=device, dtype=torch.bfloat16)
    first, _ = check_attention(q, k, v, causal=True, kv_lens=[1100, 37])
    for _ in range(5):
        assert_same_bits(sk.attention(q, k, v, causal=True, kv_lens=[1100, 37]), first)


def test_kv_heads_that_do_not_divide_evenly_among_threads(device, dtype):
    q, k, v = inputs(5, 1, 300, 22, 11, 64, device=device, dtype=dtype)
    check_attention(q, k, v, kv_lens=[300, 0, 97, 200, 1])
