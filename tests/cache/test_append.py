from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import FLOAT8, LAYOUTS, randn
from helpers.checks import assert_same_bits, assert_within_one_unit, reference
from helpers.paged_caches import CACHE_LAYOUTS, paged


def assert_same_values(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


def without_last(cache, table, lengths, counts):
    """A copy with NaN where the new tokens go."""
    copy = cache.float().clone()
    for pages, length, count in zip(table.cpu(), lengths, counts, strict=True):
        positions = torch.arange(max(length - count, 0), length)
        copy[pages[positions // cache.shape[1]], positions % cache.shape[1]] = torch.nan
    return copy.to(cache.dtype)


@given(
    counts=st.lists(st.one_of(st.integers(0, 3), st.integers(0, 70)), min_size=1, max_size=4),
    sizes=st.sampled_from([(1, 5), (8, 8), (64, 64), (192, 128)]),
    page_size=st.sampled_from([1, 16, 48, 256]),
    stored=st.sampled_from([None, FLOAT8]),
    data=st.data(),
)
def test_new_tokens_go_to_each_sequences_end_and_nothing_else_changes(
    counts, sizes, page_size, stored, data, device, dtype
):
    packed = data.draw(st.booleans())
    counts = counts if packed else [counts[0]] * len(counts)
    lengths = [data.draw(st.just(0) | st.integers(count, 300)) for count in counts]
    whole = [
        [
            randn(max(length, count), 3, size, device=device, dtype=dtype, scale=100)
            for length, count in zip(lengths, counts, strict=True)
        ]
        for size in sizes
    ]
    options = {"k_scale": torch.tensor([0.3, 1.0, 7.0], device=device), "v_scale": 0.25} if stored else {}

    def as_stored(sequence, scale):
        return (
            (sequence.float() / torch.as_tensor(scale, device=device).view(-1, 1)).clamp(-448, 448).to(FLOAT8)
        )

    kept = [[sequence[:length] for sequence, length in zip(arrays, lengths, strict=True)] for arrays in whole]
    if stored:
        kept = [
            [as_stored(sequence, scale) for sequence in arrays]
            for arrays, scale in zip(kept, options.values(), strict=True)
        ]
    *expected, table, kv_lens = paged(*kept, page_size)
    caches = data.draw(st.sampled_from(CACHE_LAYOUTS))(
        *(without_last(cache, table, lengths, counts) for cache in expected)
    )
    news = [
        [sequence[len(sequence) - count :] for sequence, count in zip(arrays, counts, strict=True)]
        for arrays in whole
    ]
    if packed:
        options["cu_seqlens"] = [0, *accumulate(counts)]
    news = [torch.cat([*arrays, arrays[0]]) if packed else torch.stack(arrays) for arrays in news]
    returned = sk.append_kv(
        *(data.draw(st.sampled_from(LAYOUTS))(new) for new in news), *caches, table, kv_lens, **options
    )
    assert all(got is cache for got, cache in zip(returned, caches, strict=True))
    assert_same_values(caches, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("size", [20, 128])
def test_a_long_prompt_into_a_float8_cache(size, device):
    k, v = (randn(1, 2100, 2, size, device=device, dtype=torch.bfloat16) for _ in range(2))
    caches = [torch.zeros(140, 16, 2, size, device=device).to(FLOAT8) for _ in range(2)]
    arguments = k, v, *caches, torch.randperm(140)[None].to(device), [2111]
    expected = reference("append_kv", *arguments, k_scale=0.004)
    for cache, wanted in zip(sk.append_kv(*arguments, k_scale=0.004), expected, strict=True):
        assert_within_one_unit(cache, wanted.astype(float))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("table", "lengths", "message"),
    [
        ([[0, 1], [2, 6]], [20, 20], r"page_table\[1, 1\] is 6, but must be at least 0 and under .* 6"),
        ([[0, 1], [-1, 3]], [20, 20], r"page_table\[1, 0\] is -1"),
        ([[0, 1], [2, 3]], [20, 33], r"kv_lens\[1\] is 33, but must be from 0 to"),
        ([[0, 1], [2, 3]], [20, -(2**40)], r"kv_lens\[1\] is -1099511627776"),
        ([[0, 1], [2, 3]], [20, 9], r"kv_lens\[1\] is 9, but must be 0 or count the 10 new tokens too"),
    ],
)
def test_a_bad_page_or_length_raises_or_stores_nothing_of_its_sequence(table, lengths, message, device):
    k = randn(2, 10, 2, 16, device=device)
    caches, expected = ([torch.zeros(6, 16, 2, 16, device=device) for _ in range(2)] for _ in range(2))
    arrays = [torch.tensor(values, device=device) for values in (table, lengths)]
    for indices in [(table, lengths)] + [arrays] * (device == "cpu"):
        with pytest.raises(ValueError, match=message):
            sk.append_kv(k, k, *caches, *indices)
    if device == "cuda":
        sk.append_kv(k, k, *caches, *arrays)
        sk.append_kv(k, k, *expected, table, [20, 0])
    assert_same_bits(tuple(caches), tuple(expected))


@pytest.mark.parametrize(
    ("table", "lengths", "message"),
    [
        ([[0, 1], [0, 2]], [10, 10], r"page_table\[0, 0\] and page_table\[1, 0\] both .* slot 0 of page 0"),
        ([[0, 1], [1, 2]], [20, 13], r"page_table\[0, 1\] and page_table\[1, 0\] both .* slot 3 of page 1"),
    ],
)
def test_two_tokens_for_one_slot_are_refused(table, lengths, message, device):
    k, caches = randn(2, 10, 2, 16, device=device), torch.zeros(2, 3, 16, 2, 16, device=device)
    indices = [torch.tensor(values) if device == "cpu" else values for values in (table, lengths)]
    with pytest.raises(ValueError, match=message):
        sk.append_kv(k, k, *caches, *indices)
    assert not caches.any()
    sk.append_kv(k, k, *caches, [[0, 1], [1, 2]], [20, 14])  # one page, but other slots
    assert_same_bits(caches[0, 1, :14], torch.cat([k[0, 6:], k[1]]))


def test_a_sequence_may_not_append_to_one_slot_twice(device):
    k, caches = randn(1, 6, 1, 8, device=device), torch.zeros(2, 1, 4, 1, 8, device=device)
    with pytest.raises(ValueError, match=r"page_table\[0, 0\] and page_table\[0, 1\] both"):
        sk.append_kv(k, k, *caches, [[0, 0]], [6])


def test_a_batch_whose_tokens_would_overflow_the_grid(device):
    batch, k = 2**21, randn(1, 1024, 1, 1, device=device)
    caches, lengths = (
        [torch.zeros_like(k) for _ in range(2)],
        torch.zeros(batch, dtype=torch.int32, device=device),
    )
    lengths[-1] = 1024
    news, table = k.expand(batch, -1, -1, -1), lengths[:1].expand(batch, 1)
    assert_same_bits(sk.append_kv(news, news, *caches, table, lengths), (k, k))


def test_refusals_name_the_cause(device):
    k, cache = randn(1, 2, 2, 16, device=device), randn(3, 4, 2, 16, device=device)
    with pytest.raises(ValueError, match="v_cache shares memory with k_cache"):
        sk.append_kv(k, k, cache, cache, [[0]], [2])
    with pytest.raises(
        ValueError, match=r"v_cache has shape \(3, 4, 2, 8\), but v's heads and head size are \(2, 16\)"
    ):
        sk.append_kv(k, k, cache, cache[..., :8].clone(), [[0]], [2])
    with pytest.raises(
        ValueError, match=r"k has shape \(1, 2, 2, 16\), but must be \(tokens, heads, head size\)"
    ):
        sk.append_kv(k, k, cache, cache.clone(), [[0]], [2], cu_seqlens=[0, 2])
