"""With `batch_invariant=True`, a query's bits depend only on itself, its position and the keys it sees."""

from functools import partial
from itertools import pairwise

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import LAYOUTS, randn
from helpers.attention_inputs import SIZES, draw_options, inputs
from helpers.checks import assert_same_bits

LENGTH = 450


def sequence_and_options(data, device, dtype):
    """Scores large enough that some rows' softmax takes its rare paths."""
    q, k, v = inputs(
        1, LENGTH, LENGTH, 4, 2, *data.draw(st.sampled_from([*SIZES, (576, 512)])), device=device, dtype=dtype
    )
    q *= torch.tensor([1, 1, 8, 300], device=device)[torch.randint(4, (LENGTH, 4, 1))]
    options = {**draw_options(data, 4, device), "batch_invariant": True, "return_lse": True}
    return q, k, v, options


def rows(results, index):
    return tuple(result[index] for result in results)


@settings(max_examples=12)
@given(data=st.data())
def test_in_any_chunks(data, device, dtype):
    q, k, v, options = sequence_and_options(data, device, dtype)
    attend = partial(sk.attention, **{**options, "causal": True})
    whole = attend(q, k, v)
    cuts = sorted(data.draw(st.sets(st.integers(1, LENGTH - 2), max_size=4)))
    for first, end in pairwise([0, *cuts, LENGTH - 1, LENGTH]):
        chunk = attend(q[:, first:end], k[:, :end], v[:, :end])
        assert_same_bits(rows(chunk, 0), rows(whole, (0, slice(first, end))))


@settings(max_examples=12)
@given(before=st.integers(0, 200), after=st.integers(0, 200), data=st.data())
def test_padded_or_packed_among_others(before, after, data, device, dtype):
    q, k, v, options = sequence_and_options(data, device, dtype)
    alone = rows(sk.attention(q, k, v, **options), 0)
    own, total = slice(before, before + LENGTH), before + LENGTH + after
    batch = [randn(3, total, *x.shape[2:], device=device, dtype=dtype) for x in (q, k, v)]
    for others, ours in zip(batch, (q, k, v), strict=True):
        others[1, own] = ours[0]

    lengths = [total, own.stop, 17]
    padded = sk.attention(*batch, q_lens=lengths, kv_lens=lengths, kv_starts=[0, before, 3], **options)
    assert_same_bits(rows(padded, (1, own)), alone)
    packed = sk.varlen_attention(*(x[1] for x in batch), [0, before, own.stop, total], **options)
    assert_same_bits(rows(packed, own), alone)


@settings(max_examples=12)
@given(data=st.data())
def test_in_any_layout(data, device, dtype):
    q, k, v, options = sequence_and_options(data, device, dtype)
    expected = sk.attention(q, k, v, **options)
    q, k, v, *outs = (data.draw(st.sampled_from(LAYOUTS))(x) for x in (q, k, v, *expected))
    assert_same_bits(sk.attention(q, k, v, **options, out=[out.fill_(torch.nan) for out in outs]), expected)


def test_whether_a_mask_or_a_window_hides_the_other_keys(device, dtype):
    q, k, v = inputs(1, LENGTH, LENGTH, 2, 1, 128, device=device, dtype=dtype)
    mask = torch.ones(LENGTH, LENGTH, device=device, dtype=torch.bool).tril().triu(-200)
    attend = partial(sk.attention, q, k, v, batch_invariant=True)
    by_window = attend(window=(200, 0))
    assert_same_bits(attend(mask=mask), by_window)
    assert_same_bits(attend(mask=torch.where(mask, 0, -torch.inf)), by_window)


def test_where_distances_round(device, dtype):
    q, k, v = inputs(1, 32, 200, 1, 1, 64, device=device, dtype=dtype)
    attend = partial(sk.attention, alibi_slopes=[2**-6], batch_invariant=True)
    assert_same_bits(attend(q[:, 8:], k, v, q_offset=2**26 + 8), attend(q, k, v, q_offset=2**26)[:, 8:])
