"""Few tiles of queries on many keys, where a GPU packs heads into a tile and splits the keys."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import FLOAT8, LAYOUTS, is_poison, randn
from helpers.attention_inputs import SIZES, draw_mask, draw_options, inputs, with_nan_before, with_nan_past
from helpers.checks import assert_close, assert_same_bits, check_attention
from helpers.paged_caches import check_paged, offsets_of, paged, sequences

any_heads = st.sampled_from([(1, 1), (3, 3), (8, 2), (7, 1), (12, 2)])
any_sizes = st.sampled_from([*SIZES, (320, 320)])
few_queries = st.integers(1, 40) | st.integers(17, 160)


def examples(device):
    return settings(max_examples=min(settings().max_examples, 4 if device == "cpu" else 16))


def test_padded_with_any_lengths_and_options(device, dtype):
    @examples(device)
    @given(queries=few_queries, keys=st.integers(600, 9000), heads=any_heads, sizes=any_sizes, data=st.data())
    def check(queries, keys, heads, sizes, data):
        q, k, v = inputs(2, queries, keys, *heads, *sizes, device=device, dtype=dtype)
        options = draw_options(data, heads[0], device) if data.draw(st.booleans()) else {}
        for name, most in (
            ("q_lens", queries),
            ("kv_lens", keys),
            ("kv_starts", keys // 2),
            ("q_offset", keys),
        ):
            if data.draw(st.booleans()):
                options[name] = [most - data.draw(st.integers(0, most)) for _ in range(2)]
        if data.draw(st.booleans()):
            options["mask"] = draw_mask(data, 2, heads[0], queries, keys, device)
        for cache in (k, v):
            with_nan_before(with_nan_past(cache, options.get("kv_lens", [])), options.get("kv_starts", []))
        q = data.draw(st.sampled_from(LAYOUTS))(with_nan_past(q, options.get("q_lens", [])))
        check_attention(q, k, v, **options, batch_invariant=data.draw(st.booleans()))

    check()


def test_packed_and_paged_with_any_mix_of_requests(device, dtype):
    @examples(device)
    @given(
        counts=st.lists(few_queries | st.just(0), min_size=1, max_size=3),
        heads=any_heads,
        sizes=any_sizes,
        data=st.data(),
    )
    def check(counts, heads, sizes, data):
        where = {"device": device, "dtype": dtype}
        lengths = [4500] + [data.draw(st.integers(0, 1500)) for _ in counts[1:]]
        keys, values = sequences(lengths, heads[1], *sizes, **where)
        q, offsets = randn(sum(counts) + 3, heads[0], sizes[0], **where), offsets_of(counts, device)
        options = draw_options(data, heads[0], device) if data.draw(st.booleans()) else {"causal": True}
        options["batch_invariant"] = data.draw(st.booleans())
        k, v = torch.cat(keys), torch.cat(values)
        check_attention(q, k, v, offsets, offsets_of(lengths, device), name="varlen_attention", **options)
        stored = data.draw(st.sampled_from([dtype, FLOAT8]))
        cache = paged(
            *([x.to(stored) for x in both] for both in (keys, values)),
            data.draw(st.sampled_from([1, 16, 64])),
        )
        check_paged(q, *cache, cu_seqlens_q=offsets, **options)

    check()


@pytest.mark.sanitize
@pytest.mark.parametrize(("queries", "heads"), [(17, 8), (1, 71), (128, 1)])
@pytest.mark.parametrize("is_invariant", [False, True], ids=["plain", "invariant"])
def test_a_split_sequence_repeats(queries, heads, is_invariant, device):
    q, k, v = inputs(2, queries, 4200, heads, 1, 64, device=device, dtype=torch.bfloat16)
    options = {"causal": True, "kv_lens": [4200, 37], "batch_invariant": is_invariant}
    first, _ = check_attention(q, k, v, **options)
    assert_same_bits(sk.attention(q, k, v, **options), first)


@pytest.mark.sanitize
@pytest.mark.parametrize("size", [64, 320])
def test_a_block_goes_on_past_hidden_tiles_and_into_another_run(size, device, request):
    q, k, v = inputs(1, 70, 4224, 1, 1, size, device=device, dtype=torch.bfloat16)
    attends = torch.rand(70, 4224, device=device) < 0.9
    attends[:, 100:4000] = False
    # So many causal queries are not split. The general kernel never splits, and is slow under racecheck.
    more = 200 if request.node.callspec.params["device"] == "cuda-general" else 21000
    q, attends = (torch.cat([x, x.new_zeros(x.shape[0], more, *x.shape[2:])], 1) for x in (q, attends[None]))
    out = sk.attention(q, k, v, mask=attends, causal=True, q_offset=4224)[:, :70]
    alone, _ = check_attention(q[:, :70], k, v, mask=attends[:, :70])
    assert_close(out, alone.double().cpu(), atol=4e-3)


@pytest.mark.parametrize(("keys", "queries"), [(260, 8), (4100, 8), (8200, 24)])
@pytest.mark.parametrize("is_invariant", [False, True], ids=["plain", "invariant"])
def test_a_part_that_some_queries_cannot_see_adds_nothing(keys, queries, is_invariant, device, dtype):
    q, k, v = inputs(1, queries, keys, 2, 1, 64, device=device, dtype=dtype)
    check_attention(q, k, v, causal=True, batch_invariant=is_invariant)


def test_a_bad_page_spoils_only_its_own_split_sequence(cuda):
    where = {"device": cuda, "dtype": torch.float16}
    k_cache, v_cache, table, lengths = paged(*sequences([6000, 5000], 1, 64, **where), 16)
    attend = partial(sk.paged_attention, randn(2, 30, 4, 64, **where), k_cache, v_cache, return_lse=True)
    sound = attend(table, lengths)
    table[0, 100] = -1
    for result, expected in zip(attend(table, lengths), sound, strict=True):
        assert is_poison(result[0])
        assert_same_bits(result[1], expected[1])


def test_more_split_sequences_than_a_block_has_threads(cuda):
    where, batch = {"device": cuda, "dtype": torch.bfloat16}, 1100
    q, k, v = inputs(1, 20, 200000, 2, 1, 64, **where)
    lengths = torch.arange(batch, device=cuda) % 7 + 20
    lengths[[0, 300, 1099]] = 200000
    out = sk.attention(*(x.expand(batch, -1, -1, -1) for x in (q, k, v)), kv_lens=lengths, causal=True)
    for number in (0, 1, 300, 1024, 1099):
        keys = slice(int(lengths[number]))
        alone = sk.attention(q, k[:, keys], v[:, keys], causal=True)
        assert_close(out[number], alone[0].double().cpu(), atol=2e-3)


@pytest.mark.parametrize(("sizes", "heads"), [((64, 64), 6), ((128, 128), 4), ((576, 512), 2)], ids=str)
@pytest.mark.parametrize("window", [None, (40000, 0)], ids=str)
def test_a_token_has_the_same_bits_split_by_runs_by_groups_or_not_at_all(sizes, heads, window, device, dtype):
    """The more tiles a call has, the longer are its parts."""
    where, on_gpu = {"device": device, "dtype": dtype}, device == "cuda"
    keys, queries = (32768 * 3 + 30, 64) if on_gpu else (2100, 20)
    q, k, v = inputs(1, queries, keys, heads, 1, *sizes, **where)
    q *= torch.tensor([1, 1, 8, 30], device=device)[torch.randint(4, (queries, heads, 1))]
    sinks = randn(heads, device=device, scale=9)
    options = {"causal": True, "window": window, "sinks": sinks, "batch_invariant": True, "return_lse": True}
    alone = sk.attention(q, k, v, **options)
    for batch in (12, 50, 140) if on_gpu else (2,):
        results = sk.attention(*(x.expand(batch, -1, -1, -1) for x in (q, k, v)), **options)
        assert_same_bits(tuple(result[-1:] for result in results), alone)
    k_cache, v_cache, table, _ = paged(k, v, 16)
    for query in (0, queries - 1):
        step = sk.paged_attention(
            q[:, query, None], k_cache, v_cache, table, [keys - queries + query + 1], **options
        )
        assert_same_bits(step, tuple(result[:, query, None] for result in alone))


@pytest.mark.parametrize("spread", [4, 12, 40])
def test_sharp_scores_give_a_row_the_same_bits_beside_calm_ones(spread, device, dtype):
    """A warp that has met sharp scores looks for the highest first."""
    q, k, v = inputs(1, 128, 1500, 1, 1, 64, device=device, dtype=dtype)
    attend = partial(sk.attention, k=k, v=v, batch_invariant=True)
    calm = attend(q * 3)
    q *= torch.tensor([3, spread], device=device).repeat(64)[:, None, None]
    assert_same_bits(attend(q)[:, ::2], calm[:, ::2])
    if dtype != torch.float32:  # whose own scores round by more than its tolerance
        check_attention(q, k, v)
