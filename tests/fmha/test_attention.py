from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import surekern as sk
from helpers.arrays import randn
from helpers.attention_inputs import every_alignment, inputs, with_nan_past
from helpers.checks import assert_close, assert_same_bits, check_attention, reference
from helpers.programs import run_python
from helpers.relocation import beside_unmapped_page, moved_to


@every_alignment
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(
    "lengths", [(1, 1), (1, 700), (63, 65), (128, 128), (129, 127), (193, 257), (700, 700)], ids=str
)
def test_matches_the_reference(causal, size, lengths, device, dtype):
    check_attention(*inputs(2, *lengths, 4, 2, size, device=device, dtype=dtype), causal=causal)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1),
        (7, 13),
        (64, 128),
        (128, 40),
        (192, 128),
        (8, 256),
        (264, 72),
        (512, 512),
        (576, 512),
        (570, 576),
    ],
    ids=str,
)
def test_any_head_size(sizes, device, dtype):
    check_attention(*inputs(1, 140, 150, 3, 1, *sizes, device=device, dtype=dtype), causal=True)


def test_every_multiple_of_eight_as_head_size(device):
    for size in range(8, 257, 8):
        check_attention(*inputs(1, 70, 150, 1, 1, size, device=device, dtype=torch.bfloat16))


@every_alignment
def test_agrees_with_pytorch(causal, device):
    q, k, v = inputs(2, 30, 50, 4, 2, 16, device=device)
    heads_first = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=causal, enable_gqa=True
    )
    assert_close(sk.attention(q, k, v, causal=causal, q_offset=0), expected.transpose(1, 2).cpu())


@every_alignment
@pytest.mark.parametrize("size", [64, 128, 256])
def test_more_tiles_than_multiprocessors(causal, size, device):
    batch = 10 if device == "cuda" else 2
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


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [63, 64, 65, 127, 128, 129])
def test_arrays_may_end_at_an_unmapped_page(length, device):
    q, k, v = inputs(1, length, length, 1, 1, 64, device=device, dtype=torch.float16)
    with moved_to(beside_unmapped_page(at_end=True)):
        check_attention(q, k, v)
        check_attention(q, k, v, mask=torch.rand(length, length).to(device) < 0.9)


def test_key_lengths_inside_one_tile(device, dtype):
    q, k, v = inputs(4, 5, 128, 2, 2, 64, device=device, dtype=dtype)
    lengths = [32, 64, 96, 48]
    with_zeros = [with_nan_past(x, lengths).nan_to_num() for x in (k, v)]
    assert_same_bits(sk.attention(q, k, v, kv_lens=lengths), sk.attention(q, *with_zeros, kv_lens=lengths))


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


@pytest.mark.parametrize("step", [-30.0, -3.0, 0.75, 3.0, 30.0])
def test_scores_that_keep_rising_or_falling(step, device, dtype):
    """Whichever way a kernel walks the keys, its softmax must keep changing its reference."""
    q, k, v = inputs(1, 40, 1200, 1, 1, 64, device=device, dtype=dtype)
    q, k = q.round(), k.round()  # so that the products are exact
    q[..., 0] = 8
    k[0, :, 0, 0] = (torch.arange(1200) // 64 - 9) * step
    check_attention(q, k, v)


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


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float32], ids=str)
def test_a_long_causal_call_needs_no_more_memory_than_its_output(kind, cuda):
    q, k, v = (torch.randn(1, 131072, 1, 64, device=cuda, dtype=kind) for _ in range(3))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = sk.attention(q, k, v, causal=True)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + 512
    assert_close(
        out[:, -3:],
        reference("attention", q[:, -3:], k, v, causal=True),
        atol=max(torch.finfo(kind).eps / 16, 1e-7),
    )


def test_a_long_call_on_the_cpu_needs_no_array_of_scores():
    code = """
        import resource, numpy as np, surekern as sk
        x = np.ones((1, 32768, 1, 8), np.float32)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert np.allclose(sk.attention(x, x, x, causal=True), 1)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_python(code)) < 16 * 1024  # KiB; the scores would be 4 GiB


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


@pytest.mark.parametrize("name", ["q_lens", "kv_lens", "kv_starts"])
@pytest.mark.parametrize("length", [-5, 100, 2**32 + 4])
def test_a_length_out_of_range(name, length, device, dtype):
    q, k, v = inputs(3, 8, 8, 2, 2, 64, device=device, dtype=dtype)
    message = rf"^attention: {name}\[1\] is {length}, but must be from 0 to 8$"
    with pytest.raises(ValueError, match=message):
        sk.attention(q, k, v, **{name: [8, length, 8]})
    whole = 0 if name == "kv_starts" else 8
    in_array = {name: torch.tensor([whole, length, whole], device=device)}
    if device == "cpu":
        with pytest.raises(ValueError, match=message):
            sk.attention(q, k, v, **in_array)
    else:
        out, lse = sk.attention(q, k, v, **in_array, return_lse=True)
        assert out[1].isnan().all()
        assert lse[1].isnan().all()
        assert_same_bits(out[::2], sk.attention(q, k, v)[::2])


@pytest.mark.parametrize(("given", "other"), [("q_lens", "kv_lens"), ("kv_lens", "q_lens")])
@pytest.mark.parametrize("option", [{"causal": True}, {"window": (2, 2)}, {"alibi_slopes": [0.1]}], ids=str)
def test_one_kind_of_length_alone_is_ambiguous(given, other, option, device):
    q, k, v = inputs(1, 8, 8, 1, 1, 16, device=device)
    with pytest.raises(ValueError, match=f"{given} alone is ambiguous .* add {other}={given} for"):
        sk.attention(q, k, v, **{given: [5]}, **option)
    for remedy in ({other: [5]}, {"q_offset": 0}):
        check_attention(q, k, v, **{given: [5]}, **option, **remedy)


def test_refusals_name_the_cause(device):
    q, k, v = inputs(2, 8, 8, 4, 2, 16, device=device)
    with pytest.raises(ValueError, match="k has 3 heads, but that must divide q's 4"):
        sk.attention(q, q[:, :, :3], q[:, :, :3])
    with pytest.raises(ValueError, match=r"head size must be from 1 to 576"):
        sk.attention(*inputs(1, 1, 1, 1, 1, 577, device=device))
    with pytest.raises(TypeError, match="v is float16, but q is float32"):
        sk.attention(q, k, v.half())
    with pytest.raises(ValueError, match=r"mask has shape \(2, 8\), but must broadcast to .* \(2, 4, 8, 8\)"):
        sk.attention(q, k, v, mask=torch.ones(2, 8, dtype=torch.bool, device=device))
    with pytest.raises(TypeError, match="mask is int64, but must be bool"):
        sk.attention(q, k, v, mask=torch.ones(8, dtype=torch.int64, device=device))
    with pytest.raises(TypeError, match=r"with return_lse it must be \(out, lse\)"):
        sk.attention(q, k, v, return_lse=True, out=torch.empty_like(q))
