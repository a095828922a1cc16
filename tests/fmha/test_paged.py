from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import FLOAT8, LAYOUTS, Poisoned, is_poison, randn
from helpers.attention_inputs import SIZES, draw_options
from helpers.checks import assert_close, assert_same_bits, reference
from helpers.paged_caches import CACHE_LAYOUTS, check_paged, offsets_of, paged, sequences

every_page_size = pytest.mark.parametrize("page_size", [1, 16, 48, 256])


@every_page_size
@pytest.mark.parametrize("queries", [1, 5, 16, 150])
def test_matches_dense_attention_on_shuffled_and_shared_pages(page_size, queries, device, dtype):
    where, lengths = {"device": device, "dtype": dtype}, [700, 257, 512, 303]
    keys, values = sequences(lengths, 2, 128, **where)
    for arrays in (keys, values):
        for sequence in arrays[1:]:
            sequence[:256] = arrays[0][:256]
    q = randn(4, queries, 8, 128, **where)
    out, lse = check_paged(q, *paged(keys, values, page_size, shared_pages=256 // page_size))
    for number in range(4):
        dense = sk.attention(
            q[number, None], keys[number][None], values[number][None], causal=True, return_lse=True
        )
        assert_close(out[number, None], dense[0].double().cpu(), atol=4 * torch.finfo(dtype).eps)
        assert_close(lse[number, None], dense[1].double().cpu(), atol=1e-4)


@settings(max_examples=30)
@given(
    counts=st.lists(
        st.one_of(st.integers(0, 3), st.integers(0, 20), st.integers(0, 200)), min_size=1, max_size=5
    ),
    heads=st.sampled_from([(1, 1), (4, 4), (8, 2), (6, 2), (16, 2), (20, 1)]),
    sizes=st.sampled_from(SIZES),
    page_size=st.sampled_from([1, 3, 8, 16, 48, 256]),
    stored=st.sampled_from([None, FLOAT8]),
    data=st.data(),
)
def test_any_mix_of_requests_options_and_layouts(
    counts, heads, sizes, page_size, stored, data, device, dtype
):
    where, packed = {"device": device, "dtype": dtype}, data.draw(st.booleans())
    counts = counts if packed else [counts[0]] * len(counts)
    lengths = [data.draw(st.sampled_from([0, count]) | st.integers(0, 500)) for count in counts]
    k_cache, v_cache, *table = paged(*sequences(lengths, heads[1], *sizes, stored, **where), page_size)
    options = draw_options(data, heads[0], device)
    if stored:
        options |= {"k_scale": torch.rand(heads[1]).to(device) + 0.5, "v_scale": 0.3}
    if packed:
        options |= {
            "cu_seqlens_q": offsets_of(counts, device),
            "max_seqlen_q": data.draw(st.none() | st.integers(1, 20)),
        }
    rows = (sum(counts) + data.draw(st.sampled_from([0, 1, 70])),) if packed else (len(counts), counts[0])
    q = data.draw(st.sampled_from(LAYOUTS))(randn(*rows, heads[0], sizes[0], **where))
    caches = data.draw(st.sampled_from(CACHE_LAYOUTS))(k_cache, v_cache)
    if data.draw(st.integers(0, 5)) == 0:
        caches = [data.draw(st.sampled_from(LAYOUTS))(cache) for cache in caches]
    check_paged(q, *caches, *table, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("stored", [None, FLOAT8], ids=["16-bit", "float8"])
@pytest.mark.parametrize(("page_size", "hint"), [(1, None), (16, 7), (48, 16)])
def test_decoding_and_prefill_together(stored, page_size, hint, device):
    where, counts = {"device": device, "dtype": torch.bfloat16}, [1, 140, 0, 7, 1, 16]
    cache = paged(*sequences([333, 190, 40, 129, 0, 64], 2, 128, stored=stored, **where), page_size)
    q = randn(sum(counts) + 2, 8, 128, **where)
    out, _ = check_paged(q, *cache, cu_seqlens_q=offsets_of(counts, device), max_seqlen_q=hint)
    assert not out[148].any()
    assert not out[-2:].any()


@pytest.mark.parametrize(
    "sizes", [(64, 64), (80, 80), (128, 128), (256, 256), (192, 128), (512, 512)], ids=str
)
@pytest.mark.parametrize("stored", [None, FLOAT8], ids=["16-bit", "float8"])
def test_one_long_sequence_among_short_and_empty_ones(sizes, stored, device):
    where = {"device": device, "dtype": torch.float16}
    cache = paged(*sequences([17, 0, 9000, 1, 300], 1, *sizes, stored, **where), 16)
    check_paged(randn(5, 2, 4, sizes[0], **where), *cache, sinks=randn(4, device=device))


def test_many_sequences(device):
    where, batch = {"device": device, "dtype": torch.bfloat16}, 66000 if device == "cuda" else 3000
    k_cache, v_cache = randn(50, 4, 1, 16, **where), randn(50, 4, 1, 16, **where)
    table, lengths = torch.randint(50, (100, 40)).to(device), torch.randint(161, (100,)).to(device)
    q = randn(100, 1, 2, 16, **where)
    expected = reference("paged_attention", q, k_cache, v_cache, table, lengths)
    times = batch // 100
    out = sk.paged_attention(
        q.repeat(times, 1, 1, 1), k_cache, v_cache, table.repeat(times, 1), lengths.repeat(times)
    )
    assert_close(out, torch.from_numpy(expected).repeat(times, 1, 1, 1), atol=0.01)


@pytest.mark.parametrize("magnitude", [1e-20, 1e20])
def test_bfloat16_queries_beyond_float16_meet_a_float8_cache(magnitude, device):
    where = {"device": device, "dtype": torch.bfloat16}
    cache = paged(*sequences([300], 1, 128, stored=FLOAT8, **where), 16)
    check_paged(randn(1, 2, 4, 128, **where, scale=magnitude), *cache, k_scale=1 / magnitude, v_scale=1e-3)


@pytest.mark.parametrize("page_size", [1, 16])
def test_every_float8_value_is_read_exactly(page_size, device, dtype):
    values = (
        torch.arange(256, dtype=torch.uint8).repeat(page_size).view(FLOAT8).view(1, -1, 2, 128).to(device)
    )
    for queries in (1, 20):
        q = torch.ones(1, queries, 2, 128, device=device, dtype=dtype)
        out = sk.paged_attention(q, torch.zeros_like(values), values, [[0]], [1], causal=False)
        assert_close(out, values[:, :1].float().expand_as(out).cpu(), rtol=0, atol=0)


@every_page_size
def test_keys_and_entries_before_every_window_are_ignored(page_size, device, dtype):
    """Not causal, so the last queries' windows begin well inside the sequence."""
    where = {"device": device, "dtype": dtype}
    keys, values = sequences([4096], 2, 64, **where)
    q, first = randn(1, 300, 4, 64, **where), 4096 - 300 - 333
    keys[0][:first] = values[0][:first] = torch.nan
    k_cache, v_cache, table, lengths = paged(keys, values, page_size)
    table[0, : first // page_size] = -7
    options = {"causal": False, "window": (333, None)}
    whole, _ = check_paged(q, k_cache, v_cache, table, lengths, **options)
    split, _ = check_paged(q[:, -4:], k_cache, v_cache, table, lengths, **options)
    assert_close(split, whole[:, -4:].double().cpu(), atol=torch.finfo(dtype).eps + 2e-6)


def test_a_part_in_which_a_query_sees_nothing(device, dtype):
    where = {"device": device, "dtype": dtype}
    cache = paged(*sequences([1, 33, 600], 1, 64, **where), 16)
    out, lse = check_paged(randn(3, 4, 2, 64, **where), *cache)
    assert not out[0, :3].any()
    assert (lse[0, :3] == -torch.inf).all()
    check_paged(randn(3, 16, 2, 64, **where), *cache, window=(2, 0))


def test_one_score_far_above_others_that_are_far_below_zero(device):
    where = {"device": device, "dtype": torch.bfloat16}
    keys, values = sequences([2000], 1, 64, **where)
    keys[0][:] = -62
    keys[0][777] = -61
    out = sk.paged_attention(torch.full((1, 1, 1, 64), 62, **where), *paged(keys, values, 16), scale=1.0)
    assert_same_bits(out[0, 0], values[0][777])


@settings(max_examples=8)
@given(stored=st.sampled_from([None, FLOAT8]), data=st.data())
def test_a_token_has_the_same_bits_however_it_is_batched_chunked_and_paged(stored, data, device, dtype):
    where, sizes = {"device": device, "dtype": dtype}, data.draw(st.sampled_from(SIZES))
    (k, other_k), (v, other_v) = sequences([400, 333], 2, *sizes, stored, **where)
    q = randn(400, 4, sizes[0], **where)
    options = {**draw_options(data, 4, device), "causal": True, "batch_invariant": True, "return_lse": True}
    options |= {"k_scale": 0.7, "v_scale": 1.3} if stored else {}
    whole = tuple(result[0] for result in sk.paged_attention(q[None], *paged([k], [v], 16), **options))
    if not stored:
        assert_same_bits(
            tuple(result[0] for result in sk.attention(q[None], k[None], v[None], **options)), whole
        )

    cuts = sorted(data.draw(st.sets(st.integers(1, 398), max_size=3)))
    for first, end in pairwise([0, *cuts, 399, 400]):
        page_size, before = data.draw(st.sampled_from([1, 5, 8, 48, 256])), data.draw(st.integers(0, 150))
        cache = paged([other_k, k[:end]], [other_v, v[:end]], page_size)
        tokens = torch.cat([randn(before, 4, sizes[0], **where), q[first:end]])
        results = sk.paged_attention(tokens, *cache, cu_seqlens_q=[0, before, len(tokens)], **options)
        assert_same_bits(
            tuple(result[before:] for result in results), tuple(result[first:end] for result in whole)
        )


@pytest.mark.parametrize("stored", [None, FLOAT8], ids=["16-bit", "float8"])
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize(
    "sizes",
    [pytest.param((64, 64), marks=pytest.mark.sanitize), (72, 72), (112, 128), (192, 128), (256, 256)],
    ids=str,
)
def test_blocks_that_take_several_tiles_of_queries(sizes, page_size, stored, cuda):
    """Their loads run on round the ring of slots, and the window leaves NaN at both ends of the keys."""
    where, lengths = {"device": cuda, "dtype": torch.bfloat16}, [711, 150]
    keys, values = sequences(lengths, 2, *sizes, stored, **where)
    q, options = randn(2, 130, 36, sizes[0], **where), {"window": (500, 0), "batch_invariant": True}
    alone = [
        sk.attention(queries[None], k[None].to(q.dtype), v[None].to(q.dtype), **options)
        for queries, k, v in zip(q, keys, values, strict=True)
    ]
    keys[0][:81] = values[0][:81] = torch.nan
    assert_same_bits(sk.paged_attention(q, *paged(keys, values, page_size), **options), torch.cat(alone))


@pytest.mark.parametrize("packed", [False, True])
def test_one_graph_serves_any_lengths_and_tables(packed, cuda):
    where = {"device": cuda, "dtype": torch.bfloat16}
    caches, q = (
        [randn(400, 16, 2, 128, **where) for _ in range(2)],
        randn(*((300,) if packed else (6, 1)), 8, 128, **where),
    )
    table, lengths, offsets = (
        torch.zeros(shape, dtype=torch.int32, device=cuda) for shape in ((6, 200), 6, 7)
    )
    options = {"cu_seqlens_q": offsets} if packed else {}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sk.paged_attention(q, *caches, table, lengths, **options)
    for counts, keys in [
        ([1] * 6, [3200, 1, 0, 17, 900, 5]),
        ([200, 1, 0, 3, 90, 1], [250] * 6),
        ([0] * 6, [0] * 6),
    ]:
        for array, values in (
            (table, torch.randint(400, (6, 200))),
            (lengths, keys),
            (offsets, [0, *accumulate(counts)]),
        ):
            array.copy_(torch.as_tensor(values))
        out.fill_(torch.nan)
        graph.replay()
        assert_same_bits(out, sk.paged_attention(q, *caches, table, lengths, **options))
        assert_close(out, reference("paged_attention", q, *caches, table, lengths, **options), atol=0.01)


@pytest.mark.sanitize
@pytest.mark.parametrize("queries", [1, 9, 200])
@pytest.mark.parametrize(
    ("array", "place", "value", "message"),
    [
        (0, (1, 18), 10**6, r"page_table\[1, 18\] is 1000000, but must be at least 0 and under"),
        (0, (1, 3), 2**32 + 1, r"page_table\[1, 3\] is 4294967297"),
        (0, (1, 0), -1, r"page_table\[1, 0\] is -1"),
        (1, 1, -5, r"kv_lens\[1\] is -5, but must be from 0 to what a row of page_table holds, 336"),
        (1, 1, 337, r"kv_lens\[1\] is 337"),
    ],
)
def test_a_bad_page_or_length_raises_or_spoils_only_its_own_sequence(
    queries, array, place, value, message, device
):
    where = {"device": device, "dtype": torch.float16}
    k_cache, v_cache, *indices = paged(*sequences([220, 300, 250], 1, 64, **where), 16)
    q = randn(3, queries, 4, 64, **where)
    expected = reference("paged_attention", q, k_cache, v_cache, *indices)
    indices = [values.long() if value >= 2**31 else values for values in indices]
    indices[array][place], out = value, Poisoned(q)
    for given_indices in [[values.tolist() for values in indices]] + [indices] * (device == "cpu"):
        with pytest.raises(ValueError, match=message):
            sk.paged_attention(q, k_cache, v_cache, *given_indices, out=out.array)
    assert is_poison(out.memory)
    if device == "cuda":
        result, lse = sk.paged_attention(q, k_cache, v_cache, *indices, return_lse=True)
        assert is_poison(result[1])
        assert is_poison(lse[1])
        assert_close(result[::2], expected[::2], atol=2e-3)


@pytest.mark.sanitize
def test_garbage_in_every_index_array_stays_in_bounds(cuda):
    where = {"device": cuda, "dtype": torch.bfloat16}
    caches, q = [randn(9, 16, 1, 64, **where) for _ in range(2)], randn(150, 2, 64, **where)
    for _ in range(6):
        table, lengths, offsets = (
            torch.randint(low, high, shape).to(cuda)
            for low, high, shape in [(-1, 10, (5, 8)), (-9, 140, (5,)), (-20, 170, (6,))]
        )
        out, copies = Poisoned(q), [Poisoned(cache) for cache in caches]
        sk.paged_attention(q, *caches, table, lengths, cu_seqlens_q=offsets, out=out.array)
        sk.append_kv(q[:, :1], q[:, 1:], *(copy.array for copy in copies), table, lengths, cu_seqlens=offsets)
        assert all(array.margins_are_intact() for array in (out, *copies))


@pytest.mark.sanitize
@pytest.mark.parametrize("stored", [torch.bfloat16, FLOAT8], ids=["16-bit", "float8"])
def test_the_calls_just_before_may_rewrite_lengths_table_and_cache(stored, cuda):
    """Launches overlap, and with a table this wide the decoding kernel reads ahead, here in garbage."""
    where = {"device": cuda, "dtype": torch.bfloat16}
    caches = [randn(40, 16, 8, 128, **where).to(stored) for _ in range(2)]
    q = randn(4, 1, 8, 128, **where)
    table, lengths = torch.randint(36, (4, 600), device=cuda), torch.tensor([1500, 3, 0, 700], device=cuda)
    table[range(4), (lengths - 1) // 16] = torch.arange(36, 40, device=cuda)
    logits = [torch.nn.functional.one_hot(values).float() for values in (table, lengths)]
    garbage = [torch.randint_like(table, -50, 90), torch.tensor([9600, -1, 9000, 10**12], device=cuda)]
    for _ in range(2):  # the first round loads the kernels
        indices = [values.clone() for values in garbage]
        k, v = (randn(4, 1, 8, 128, **where) for _ in range(2))
        torch.cuda._sleep(10**7)  # so that the calls queue up
        before = sk.paged_attention(q, *caches, *indices)
        for one_hot, values in zip(logits, indices, strict=True):
            sk.sample(one_hot, temperature=0, out=values)
        sk.append_kv(k, v, *caches, *indices)
        after = sk.paged_attention(q, *caches, *indices)
    assert is_poison(before)
    assert_close(after, reference("paged_attention", q, *caches, table, lengths), atol=0.01)


def test_a_cache_without_pages(device):
    q, cache = (
        randn(2, 1, 2, 64, device=device, dtype=torch.float16),
        torch.empty(0, 16, 2, 64, device=device).half(),
    )
    for width in (0, 3):
        assert not sk.paged_attention(
            q, cache, cache, torch.zeros(2, width, dtype=torch.int32, device=device), [0, 0]
        ).any()


@pytest.mark.parametrize("queries", [1, 40])
def test_offsets_past_32_bits(queries, large_gpu):
    where = {"device": large_gpu, "dtype": torch.float16}
    k_cache, v_cache = torch.empty(140000, 2, 16, 8, 128, **where).unbind(1)
    table = torch.tensor([[139999, 65536, 0, 131072]], device=large_gpu)
    k, v, q = (randn(1, length, 8, 128, **where) for length in (60, 60, queries))
    sk.append_kv(k, v, k_cache, v_cache, table, [60])
    expected = reference("attention", q, k, v, causal=True)
    assert_close(sk.paged_attention(q, k_cache, v_cache, table, [60]), expected, atol=2e-3)


def test_refusals_name_the_cause(device):
    where = {"device": device, "dtype": torch.float16}
    q, (k, v, table, lengths) = randn(2, 1, 4, 64, **where), paged(*sequences([20, 5], 2, 64, **where), 16)
    with pytest.raises(
        TypeError, match="k_cache is bfloat16, but must be float8_e4m3fn or q's type, float16"
    ):
        sk.paged_attention(q, k.bfloat16(), v, table, lengths)
    with pytest.raises(TypeError, match="v_cache is float8_e4m3fn, but k_cache is float16"):
        sk.paged_attention(q, k, v.to(FLOAT8), table, lengths)
    with pytest.raises(ValueError, match="k_scale is given, but the cache is float16, not float8"):
        sk.paged_attention(q, k, v, table, lengths, k_scale=2.0)
    with pytest.raises(ValueError, match=r"v_scale has shape \(4,\), but the cache has 2 heads"):
        sk.paged_attention(q, k.to(FLOAT8), v.to(FLOAT8), table, lengths, v_scale=[1.0] * 4)
    with pytest.raises(ValueError, match="k_scale is 0, but must be finite and at least"):
        sk.paged_attention(q, k.to(FLOAT8), v.to(FLOAT8), table, lengths, k_scale=0.0)
    with pytest.raises(ValueError, match=r"page_table has shape \(1, 4\), but must be \(2, max pages\)"):
        sk.paged_attention(q, k, v, table[:1], lengths)
    with pytest.raises(ValueError, match=r"k_cache has 16 heads, .* \(the axes are pages, page size, heads"):
        sk.paged_attention(q, k.transpose(1, 2), v.transpose(1, 2), table, lengths)
    with pytest.raises(TypeError, match="page_table is missing"):
        sk.paged_attention(q, k, v, None, lengths)
