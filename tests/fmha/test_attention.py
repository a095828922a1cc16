from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surekern as sk
from support import FLOATS, LAYOUTS, assert_close, assert_same_bits, check_attention, randn

every_alignment = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def inputs(batch, q_length, k_length, heads, kv_heads, size, value_size=None, **where):
    return (
        randn(batch, q_length, heads, size, **where),
        randn(batch, k_length, kv_heads, size, **where),
        randn(batch, k_length, kv_heads, value_size or size, **where),
    )


def with_nan_past(tensor, lengths):
    for sequence, length in enumerate(lengths):
        tensor[sequence, length:] = torch.nan
    return tensor


@every_alignment
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    "lengths", [(1, 1), (1, 700), (63, 65), (128, 128), (129, 127), (193, 257), (700, 700)], ids=str
)
def test_matches_the_reference(causal, size, lengths, device, dtype):
    check_attention(*inputs(2, *lengths, 4, 2, size, device=device, dtype=dtype), causal=causal)


@pytest.mark.parametrize(
    "sizes", [(1, 1), (7, 13), (32, 32), (80, 80), (64, 128), (128, 40), (192, 128), (512, 512)], ids=str
)
def test_any_head_size(sizes, device, dtype):
    check_attention(*inputs(1, 140, 150, 3, 1, *sizes, device=device, dtype=dtype), causal=True)


@every_alignment
def test_agrees_with_pytorch(causal, device):
    q, k, v = inputs(2, 30, 50, 4, 2, 16, device=device)
    heads_first = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=causal, enable_gqa=True
    )
    assert_close(sk.attention(q, k, v, causal=causal, q_offset=0), expected.transpose(1, 2).cpu())


@every_alignment
@pytest.mark.parametrize("size", [64, 128])
def test_more_tiles_than_multiprocessors(causal, size, device):
    batch = 24 if device == "cuda" else 2
    q, k, v = inputs(batch, 400, 520, 8, 2, size, device=device, dtype=torch.bfloat16)
    check_attention(q, k, v, causal=causal)
    q_lens, kv_lens = torch.randint(401, (batch,)), torch.randint(521, (batch,))
    q, k, v = with_nan_past(q, q_lens), with_nan_past(k, kv_lens), with_nan_past(v, kv_lens)
    check_attention(q, k, v, causal=causal, q_lens=q_lens.to(device), kv_lens=kv_lens.to(device))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("size", "kind"), [(64, torch.float16), (128, torch.bfloat16), (136, torch.float32)], ids=str
)
def test_padding_may_be_nan(size, kind, device):
    q, k, v = inputs(6, 130, 400, 2, 1, size, device=device, dtype=kind)
    q_lens, kv_lens = [130, 1, 0, 77, 130, 130], [32, 64, 96, 0, 385, 400]
    q, k, v = with_nan_past(q, q_lens), with_nan_past(k, kv_lens), with_nan_past(v, kv_lens)
    for causal in (False, True):
        out, _ = check_attention(q, k, v, q_lens=q_lens, kv_lens=kv_lens, causal=causal)
        assert not out.isnan().any()


@pytest.mark.sanitize
def test_a_block_works_through_many_tiles(device):
    q, k, v = inputs(3, 20, 140, 140, 1, 64, device=device, dtype=torch.float16)
    check_attention(q, k, v, kv_lens=[140, 0, 131])


def test_keys_after_every_query_may_be_nan(device, dtype):
    q, k, v = inputs(1, 4, 16, 2, 2, 64, device=device, dtype=dtype)
    out, _ = check_attention(q, with_nan_past(k, [4]), with_nan_past(v, [4]), causal=True, q_offset=0)
    assert not out.isnan().any()


def test_a_query_with_no_key_gives_zero(device, dtype):
    out, lse = check_attention(*inputs(1, 4, 1, 2, 2, 64, device=device, dtype=dtype), causal=True)
    assert not out[0, :3].any()
    assert lse[0, :3].isneginf().all()


@pytest.mark.parametrize("q_offset", [0, -70, 5, 1000, 2**62, -(2**62), [3, -9]], ids=str)
def test_q_offset_places_the_queries(q_offset, device, dtype):
    check_attention(
        *inputs(2, 150, 200, 2, 1, 64, device=device, dtype=dtype), causal=True, q_offset=q_offset
    )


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


def test_a_mask_of_the_lowest_finite_float(device, dtype):
    mask = torch.full((8, 8), torch.finfo(torch.float32).min, device=device).triu()
    out, _ = check_attention(*inputs(1, 8, 8, 1, 1, 64, device=device, dtype=dtype), mask=mask)
    assert out.isfinite().all()


@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-9, 0.4])
def test_any_finite_scale(scale, device, dtype):
    check_attention(*inputs(1, 70, 140, 2, 2, 64, device=device, dtype=dtype), scale=scale, causal=True)


@pytest.mark.parametrize("q_value", [64.0, 2.0**15])
@pytest.mark.parametrize("sign", [-1, 1])
def test_huge_scores_pick_the_highest_key(q_value, sign, device, dtype):
    q, k, v = inputs(1, 3, 300, 1, 1, 64, device=device, dtype=dtype)
    q[:], k[:] = q_value, sign * 480
    k[0, 170] += 10
    assert_same_bits(check_attention(q, k, v)[0], v[:, 170:171].expand(-1, 3, -1, -1))


@every_alignment
def test_views_have_the_bits_of_packed_copies(causal, device, dtype):
    qkv = randn(2, 200, 3, 4, 64, device=device, dtype=dtype)
    views = qkv.unbind(2)
    expected = sk.attention(*(view.contiguous() for view in views), causal=causal)
    assert_same_bits(sk.attention(*views, causal=causal), expected)
    heads_first = [view.transpose(1, 2).contiguous().transpose(1, 2) for view in views]
    assert_same_bits(
        sk.attention(*heads_first, causal=causal, out=torch.empty_like(heads_first[0])), expected
    )


@given(
    q_length=st.integers(1, 300),
    k_length=st.integers(1, 300),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2), (18, 1)]),
    size=st.sampled_from([5, 16, 64, 96, 128, 200]),
    causal=st.booleans(),
    data=st.data(),
)
def test_any_mix_of_shapes_lengths_and_layouts(q_length, k_length, heads, size, causal, data, device, dtype):
    q, k, v = inputs(2, q_length, k_length, *heads, size, device=device, dtype=dtype)
    options = {}
    if data.draw(st.booleans()):
        options["q_lens"] = data.draw(st.tuples(*[st.integers(0, q_length)] * 2))
        options["kv_lens"] = data.draw(st.tuples(*[st.integers(0, k_length)] * 2))
        q, k, v = with_nan_past(q, options["q_lens"]), *(with_nan_past(x, options["kv_lens"]) for x in (k, v))
    if data.draw(st.booleans()):
        q, k, v = (data.draw(st.sampled_from(LAYOUTS))(tensor) for tensor in (q, k, v))
    check_attention(q, k, v, causal=causal, q_offset=data.draw(st.none() | st.integers(-310, 310)), **options)


def test_keys_may_be_shared_by_the_batch(device, dtype):
    q, k, v = inputs(3, 50, 90, 2, 2, 64, device=device, dtype=dtype)
    check_attention(q, k[:1].expand_as(k), v[:1].expand_as(v))


@pytest.mark.parametrize(
    "shape", [(0, 3, 3, 2, 1), (2, 0, 3, 2, 1), (2, 3, 0, 2, 1), (2, 3, 3, 0, 0)], ids=str
)
def test_empty_axes(shape, device, dtype):
    check_attention(*inputs(*shape, 64, device=device, dtype=dtype), causal=True)


@pytest.mark.parametrize(("batch", "heads"), [(66000, 1), (1, 66000)])
def test_more_heads_or_sequences_than_a_grid_axis(batch, heads, device, dtype):
    q, k, v = inputs(batch, 2, 1, heads, heads, 8, device=device, dtype=dtype)
    assert_close(sk.attention(q, k, v), v.expand_as(q).double().cpu())


def test_offsets_past_32_bits(large_gpu):
    x = torch.empty(33000, 128, 8, 128, device=large_gpu, dtype=torch.bfloat16).normal_()
    out = sk.attention(x, x, x, causal=True)
    for ends in (slice(0, 2), slice(-2, None)):
        assert_same_bits(out[ends], sk.attention(x[ends], x[ends], x[ends], causal=True))


def test_eight_threads_each_get_the_bits_they_get_alone(device):
    shapes = [(384, 32), (100, 64), (384, 64), (385, 16), (500, 128), (640, 256), (400, 80), (77, 32)]
    calls = []
    for number, (length, size) in enumerate(shapes):
        qkv = randn(number + 1, length, 3, 2, size, device=device, dtype=torch.float16)
        lengths = torch.randint(1, length + 1, (number + 1,)).to(device)
        calls.append((qkv.unbind(2), lengths, sk.attention(*qkv.unbind(2), kv_lens=lengths)))
    if device == "cuda":
        torch.cuda.synchronize()

    def repeat(views, lengths, alone):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            for out in [sk.attention(*views, kv_lens=lengths) for _ in range(200 if device == "cuda" else 2)]:
                assert_same_bits(out, alone)

    with ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(repeat, *call) for call in calls]:
            future.result()


@pytest.mark.parametrize("name", ["q_lens", "kv_lens"])
@pytest.mark.parametrize("length", [-5, 100, 2**32 + 4])
def test_a_length_out_of_range(name, length, device, dtype):
    q, k, v = inputs(3, 8, 8, 2, 2, 64, device=device, dtype=dtype)
    message = rf"^attention: {name}\[1\] is {length}, but must be from 0 to 8$"
    with pytest.raises(ValueError, match=message):
        sk.attention(q, k, v, **{name: [8, length, 8]})
    in_array = {name: torch.tensor([8, length, 8], device=device)}
    if device == "cpu":
        with pytest.raises(ValueError, match=message):
            sk.attention(q, k, v, **in_array)
    else:
        out, lse = sk.attention(q, k, v, **in_array, return_lse=True)
        assert out[1].isnan().all()
        assert lse[1].isnan().all()
        assert_same_bits(out[::2], sk.attention(q, k, v)[::2])


def test_refusals_name_the_cause(device):
    q, k, v = inputs(2, 8, 8, 4, 2, 16, device=device)
    with pytest.raises(ValueError, match="kv_lens alone is ambiguous"):
        sk.attention(q, k, v, causal=True, kv_lens=[8, 5])
    with pytest.raises(ValueError, match="k has 3 heads, but that must divide q's 4"):
        sk.attention(q, q[:, :, :3], q[:, :, :3])
    with pytest.raises(ValueError, match=r"head size must be from 1 to 512"):
        sk.attention(*inputs(1, 1, 1, 1, 1, 513, device=device))
    with pytest.raises(TypeError, match="v is float16, but q is float32"):
        sk.attention(q, k, v.half())
    with pytest.raises(ValueError, match=r"mask has shape \(2, 8\), but must broadcast to .* \(2, 4, 8, 8\)"):
        sk.attention(q, k, v, mask=torch.ones(2, 8, dtype=torch.bool, device=device))
    with pytest.raises(TypeError, match="mask is int64, but must be bool"):
        sk.attention(q, k, v, mask=torch.ones(8, dtype=torch.int64, device=device))
    with pytest.raises(TypeError, match=r"with return_lse it must be \(out, lse\)"):
        sk.attention(q, k, v, return_lse=True, out=torch.empty_like(q))
