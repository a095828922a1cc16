"""Masks whose tiles are skipped or staged, trees of drafts, and slopes for each sequence."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import FLOAT8, LAYOUTS, is_poison, randn
from helpers.attention_inputs import draw_options, inputs
from helpers.checks import assert_close, assert_same_bits, check_attention
from helpers.gradients import gradients
from helpers.paged_caches import check_paged, offsets_of, paged, sequences

MASK_TYPES = [torch.bool, torch.float16, torch.bfloat16, torch.float32]


def as_mask(attends, dtype, terms=0.0):
    return attends if dtype == torch.bool else torch.where(attends, terms, -torch.inf).to(dtype)


def sparse_blocks(*shape, block, share):
    blocks = torch.rand(*shape[:-2], *(-(-size // block) for size in shape[-2:])) < share
    return blocks.repeat_interleave(block, -1).repeat_interleave(block, -2)[..., : shape[-2], : shape[-1]]


@settings(max_examples=8)
@given(
    queries=st.sampled_from([20, 130]),
    keys=st.integers(100, 900) | st.integers(8000, 9000),
    size=st.sampled_from([64, 128, 192, 256, 320]),
    block=st.sampled_from([64, 128, 200, 4096]),
    mask_type=st.sampled_from(MASK_TYPES),
    data=st.data(),
)
def test_blocks_that_are_hidden_clear_or_mixed(queries, keys, size, block, mask_type, data, device):
    q, k, v = inputs(1, queries, keys, 2, 1, size, min(size, 128), device=device, dtype=torch.bfloat16)
    shape = data.draw(st.sampled_from([1, 2])), queries, keys
    terms = torch.randn(shape) * sparse_blocks(*shape, block=block, share=0.3)
    mask = as_mask(sparse_blocks(*shape, block=block, share=0.3), mask_type, terms).to(device)
    options = draw_options(data, 2, device) if data.draw(st.booleans()) else {}
    options["kv_starts"] = [data.draw(st.sampled_from([0, 0, 37]))]
    if data.draw(st.integers(0, 3)) == 0:
        k, mask = (data.draw(st.sampled_from(LAYOUTS))(x) if x.is_floating_point() else x for x in (k, mask))
    check_attention(q, k, v, mask=mask, **options)


@pytest.mark.parametrize("mask_type", MASK_TYPES, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [pytest.param((64, 64), marks=pytest.mark.sanitize), (128, 128), (192, 128), (256, 256), (512, 512)],
    ids=str,
)
def test_a_bias_gives_the_same_bits_however_its_rows_lie(sizes, mask_type, device, dtype):
    q, k, v = inputs(1, 70, 302, 2, 1, *sizes, device=device, dtype=dtype)
    mask = as_mask(torch.rand(2, 70, 302) < 0.8, mask_type, torch.randn(2, 70, 302)).to(device)
    out, _ = check_attention(q, k, v, mask=mask)
    shifted = torch.cat([mask.flatten()[:1], mask.flatten()])[1:].view_as(mask)
    aligned = mask.new_zeros(2, 70, 320)[..., :302].copy_(mask)
    for other in (shifted, aligned, mask.mT.contiguous().mT):
        assert_same_bits(sk.attention(q, k, v, mask=other), out)


@pytest.mark.parametrize("device", ["cpu", "cuda", "cuda-portable"], indirect=True)
def test_tiles_that_the_mask_hides_between_others_are_not_read(device):
    """Their values are NaN, which a weight of 0 would not hide."""
    q, k, v = inputs(1, 130, 9216, 1, 1, 64, device=device, dtype=torch.bfloat16)
    attends = torch.ones(9216, dtype=torch.bool, device=device)
    attends[384:768] = attends[3840:8448] = False
    expected = sk.attention(q, k, v, mask=attends)
    v[:, ~attends] = torch.nan
    assert_same_bits(sk.attention(q, k, v, mask=attends), expected)


def test_a_mask_over_no_keys(device):
    q, k, v = inputs(4, 1024, 0, 8, 8, 64, device=device, dtype=torch.bfloat16)
    torch.full((64,), 1000, dtype=torch.int32, device=device)  # the freed memory becomes the workspace
    out, _ = check_attention(
        q, k, v, mask=torch.ones(4, 1, 1024, 1, dtype=torch.bool, device=device), batch_invariant=True
    )
    assert not out.any()


def random_tree(tokens, columns):
    """Each token sees itself and its ancestors."""
    sees = torch.eye(tokens, columns, dtype=torch.bool)
    for token in range(1, tokens):
        sees[token] |= sees[torch.randint(token, ())]
    return sees


@pytest.mark.parametrize(
    "queries",
    [pytest.param(6, marks=pytest.mark.sanitize), pytest.param(40, marks=pytest.mark.sanitize), 150],
)
@pytest.mark.parametrize(("stored", "size"), [(None, 128), (FLOAT8, 128), (None, 576)], ids=str)
def test_a_tree_of_drafts(queries, stored, size, device):
    where = {"device": device, "dtype": torch.bfloat16}
    cache = paged(*sequences([1030, queries, 0, 3], 1, size, min(size, 512), stored, **where), 16)
    trees = torch.stack([random_tree(queries, queries) for _ in range(4)]).to(device)
    q = randn(4, queries, 4, size, **where)
    check_paged(q, *cache, mask=trees)
    check_paged(q, *cache, mask=trees[0], causal=False)

    counts = [queries, 2, 1, 3]
    trees = torch.cat([random_tree(count, queries) for count in [*counts, 2]]).to(device)
    check_paged(q.flatten(0, 1)[: len(trees)], *cache, mask=trees, cu_seqlens_q=offsets_of(counts, device))


def test_a_path_of_a_tree_is_a_sequence_of_its_own(device, dtype):
    where = {"device": device, "dtype": dtype}
    (k,), (v,) = sequences([300], 2, 64, **where)
    q, tree = randn(1, 12, 4, 64, **where), random_tree(12, 12).to(device)
    out = sk.paged_attention(q, *paged([k], [v], 16), mask=tree[None])
    path = torch.cat([tree.new_ones(288), tree[-1]])
    alone = sk.attention(q[:, -1:], k[None, path], v[None, path])
    assert_close(out[:, -1:], alone.double().cpu(), atol=max(torch.finfo(dtype).eps, 1e-6))


def test_a_tree_that_does_not_fit_is_refused(device):
    where = {"device": device, "dtype": torch.float16}
    q, cache = randn(2, 3, 2, 64, **where), paged(*sequences([20, 30], 1, 64, **where), 16)
    tree = torch.ones(6, 3, dtype=torch.bool, device=device)
    with pytest.raises(TypeError, match="mask is float32, but must be bool"):
        sk.paged_attention(q, *cache, mask=tree[:3].float())
    with pytest.raises(ValueError, match=r"must broadcast to \(batch, Lq, Lq\) = \(2, 3, 3\)"):
        sk.paged_attention(q, *cache, mask=tree)
    q = q.flatten(0, 1)
    with pytest.raises(ValueError, match=r"must be \(6, the most queries of a sequence\)"):
        sk.paged_attention(q, *cache, mask=tree[:5], cu_seqlens_q=[0, 3, 6])
    with pytest.raises(ValueError, match="sequence 1 has 4 queries, and needs a column for each"):
        sk.paged_attention(q, *cache, mask=tree, cu_seqlens_q=[0, 2, 6])
    if device == "cuda":
        out = sk.paged_attention(q, *cache, mask=tree, cu_seqlens_q=offsets_of([2, 4], device))
        assert out[:2].isfinite().all()
        assert is_poison(out[2:])


@pytest.mark.parametrize(("queries", "keys"), [(3, 300), (30, 1100), (140, 140)])
def test_each_sequence_has_its_own_slopes(queries, keys, device, dtype):
    q, k, v = inputs(3, queries, keys, 4, 2, 64, device=device, dtype=dtype)
    options = {"alibi_slopes": torch.rand(3, 4, device=device) / 8, "causal": True}
    check_attention(q, k, v, **options)
    check_paged(q, *paged(k, v, 16), **options)
    offsets = offsets_of([queries] * 3, device), offsets_of([keys] * 3, device)
    check_attention(*(x.flatten(0, 1) for x in (q, k, v)), *offsets, name="varlen_attention", **options)
    with pytest.raises(ValueError, match=r"alibi_slopes has shape \(2, 4\), but .*\(3, 4\)"):
        sk.attention(q, k, v, alibi_slopes=options["alibi_slopes"][:2])


def test_and_their_gradients_follow_them(device, dtype):
    arrays = inputs(2, 70, 70, 2, 1, 64, device=device, dtype=dtype)
    slopes, change = torch.tensor([[0.5, 0.0], [0.01, 0.2]], device=device), torch.randn_like(arrays[0])
    padded = gradients(sk.attention, arrays, {"alibi_slopes": slopes}, [change])
    options = {"alibi_slopes": slopes, "cu_seqlens_q": [0, 70, 140]}
    packed = gradients(
        sk.varlen_attention, [x.flatten(0, 1) for x in arrays], options, [change.flatten(0, 1)]
    )
    last = gradients(sk.attention, [x[1:] for x in arrays], {"alibi_slopes": slopes[1]}, [change[1:]])
    for of_padded, of_packed, alone in zip(padded, packed, last, strict=True):
        for found in (of_padded[1], of_packed[70:]):
            assert_close(found, alone[0].double().cpu(), atol=4 * max(torch.finfo(dtype).eps, 1e-6))
