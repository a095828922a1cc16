import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import FLOATS, LAYOUTS, as_tuple, randn
from helpers.checks import assert_close, assert_same_bits, check, reference, run

NORMS = ["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"]
every_norm = pytest.mark.parametrize("name", NORMS)


def inputs(name, *shape, **where):
    """x, and a residual or a gate if the function takes one."""
    return [randn(*shape, **where) for _ in range(2 if name.startswith(("add", "gated")) else 1)]


@every_norm
@pytest.mark.parametrize(
    "width", [1, 7, 8, 64, 136, 1000, 1024, 1032, 4099, 16384, 32768, 32776, 65537, 131072, 140001]
)
def test_matches_the_reference(name, width, device, dtype):
    where = {"device": device, "dtype": dtype}
    check(name, *inputs(name, 5, width, **where), randn(width, **where), randn(width, **where))


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [2**18, 2**18 + 1, 2**21 + 8])
def test_rows_that_wait_in_shared_memory_in_place(width, device):
    x, residual = (randn(2, width, device=device, dtype=torch.bfloat16) for _ in range(2))
    x[1] += 8  # far enough from zero mean for one more pass
    expected = check("add_layer_norm", x, residual)
    assert_same_bits(sk.add_layer_norm(x, residual, out=x, residual_out=residual), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["rms_norm", "add_layer_norm"])
@pytest.mark.parametrize("width", [24, 111, 2048, 3584, 4099, 20000, 140001])
def test_narrow_and_wide_rows_without_weights(name, width, device):
    arrays = inputs(name, 7, width, device=device, dtype=torch.float16)
    arrays[0][5] += 9  # far from zero mean, which takes a second pass
    check(name, *arrays)


@pytest.mark.parametrize("rows", [1, 19, 99, 989])
@pytest.mark.parametrize("width", [111, 500, 768, 1024, 1536, 2560, 3072, 3584, 4096, 8192])
def test_no_vector_width_is_assumed(rows, width, device):
    where = {"device": device, "dtype": torch.float16}
    x, residual, weight = randn(rows, width, **where), randn(rows, width, **where), randn(width, **where)
    check("add_rms_norm", x, residual, weight, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shape", [(1, 1024, 2048), (1, 1024, 4096), (70000, 1024)], ids=str)
def test_layer_norm_repeats_when_warps_share_a_row(shape, device):
    runs = 1000 if device == "cuda" else 3
    x = randn(*shape, device=device) if device == "cuda" else randn(300, shape[-1], device=device)
    x[..., ::2, :] += 4  # far enough from zero mean for the variance to take a pass of its own
    weight, bias = randn(shape[-1], device=device), randn(shape[-1], device=device)
    first = sk.layer_norm(x, weight, bias)
    assert_close(first[..., -50:, :], reference("layer_norm", x[..., -50:, :], weight, bias))
    assert not sum((sk.layer_norm(x, weight, bias) != first).any() for _ in range(runs))


@every_norm
@pytest.mark.parametrize("weight_dtype", [None, *FLOATS], ids=str)
@pytest.mark.parametrize("bias_dtype", [None, *FLOATS], ids=str)
def test_weight_and_bias_may_have_any_type(name, weight_dtype, bias_dtype, device):
    weight, bias = (kind and randn(512, device=device, dtype=kind) for kind in (weight_dtype, bias_dtype))
    check(name, *inputs(name, 3, 512, device=device, dtype=torch.bfloat16), weight, bias, weight_offset=1.0)


@pytest.mark.parametrize("name", ["add_rms_norm", "add_layer_norm"])
@pytest.mark.parametrize("width", [333, 4096])
def test_a_float32_residual_stays_float32(name, width, device, dtype):
    x, residual = randn(4, width, device=device, dtype=dtype), randn(4, width, device=device)
    y, total = check(name, x, residual, randn(width, device=device))
    assert (y.dtype, total.dtype) == (dtype, torch.float32)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_the_rounded_sum_is_what_is_normalised(name, device, dtype):
    x, residual = randn(6, 768, device=device, dtype=dtype), randn(6, 768, device=device, dtype=dtype)
    x[0, :400], residual[0, :400] = 1.0, 2.0**-8
    assert_same_bits(run("add_" + name, x, residual), (getattr(sk, name)(x + residual), x + residual))


@every_norm
@pytest.mark.parametrize("width", [100, 2048, 4099, 300001])
def test_in_place(name, width, device, dtype):
    arrays = inputs(name, 9, width, device=device, dtype=dtype)
    arrays[0][5] += 9
    expected = getattr(sk, name)(*arrays)
    getattr(sk, name)(*arrays, **dict(zip(["out", "residual_out"], arrays, strict=False)))
    assert_same_bits(tuple(arrays), expected)


@given(
    name=st.sampled_from([*NORMS, "gated_rms_norm"]),
    leading=st.lists(st.integers(1, 5), max_size=3),
    width=st.one_of(st.integers(1, 300), st.integers(1, 700).map(lambda n: 8 * n), st.integers(1, 40000)),
    layouts=st.lists(st.sampled_from(LAYOUTS), min_size=5, max_size=5),
    means=st.sampled_from([0, 0.5, 20]),
)
def test_a_row_has_the_same_bits_in_any_batch_and_layout(name, leading, width, layouts, means, device, dtype):
    where = {"device": device, "dtype": dtype}
    rows, columns = inputs(name, *leading, width, **where), [randn(width, **where), randn(width, **where)]
    rows[0] += randn(*leading, 1, **where, scale=means)
    columns = columns[: 1 if name == "gated_rms_norm" else 2]
    expected = as_tuple(check(name, *rows, *columns))
    function = getattr(sk, name)

    moved = [layout(array) for layout, array in zip(layouts, rows + columns, strict=False)]
    assert_same_bits(function(*moved, out=layouts[-1](rows[0])), expected)
    last = (-1,) * len(leading)
    assert_same_bits(function(*[row[last] for row in rows], *columns), tuple(row[last] for row in expected))


@pytest.mark.parametrize("name", [*NORMS, "gated_rms_norm"])
@pytest.mark.parametrize(
    "width", [7, 8, 24, 63, 128, 255, 264, 768, 1025, 1536, 2560, 4096, 4099, 5128, 8192, 20001]
)
def test_a_row_has_the_same_bits_in_a_large_batch(name, width, device, dtype):
    """A GPU spreads a few rows over more threads than many."""
    many = max(2**22 // width, 4500) if device == "cuda" else 258
    rows = [array.repeat(many // 3, 1) for array in inputs(name, 3, width, device=device, dtype=dtype)]
    rows[0][1] += 9
    rows[0][2] = -0.0
    weight = randn(width, device=device, dtype=dtype)
    expected = as_tuple(getattr(sk, name)(*rows, weight))
    for batch in (1, 255, 256):
        results = getattr(sk, name)(*[row[:batch] for row in rows], weight)
        assert_same_bits(results, tuple(result[:batch] for result in expected))


def test_leading_axes_may_be_permuted_or_broadcast(device, dtype):
    x = randn(4, 3, 6, 128, device=device, dtype=dtype)
    check("add_rms_norm", x.permute(2, 0, 1, 3), x[0, :, 0].expand(6, 4, 3, 128))


def test_strided_leading_axes_are_not_copied(cuda):
    q = randn(64, 512, 3, 8, 128, device=cuda, dtype=torch.bfloat16)[:, :, 1].transpose(1, 2)
    expected = sk.rms_norm(q.contiguous())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sk.rms_norm(q, out=q)
    assert torch.cuda.max_memory_allocated() == before
    assert_same_bits(q, expected)


@pytest.mark.parametrize("width", [1000, 4096])
def test_layer_norm_far_from_zero_mean(width, device):
    check("layer_norm", randn(4, width, device=device) + 3e4)
    assert not sk.layer_norm(torch.full((2, width), 1000.1, device=device)).any()


@every_norm
def test_a_row_of_a_million_columns(name, device):
    check(name, *inputs(name, 2, 2**20 + 3, device=device))


@every_norm
@pytest.mark.parametrize("shape", [(0, 16), (3, 0, 16), (4, 0), (70000, 2)], ids=str)
def test_empty_arrays_and_many_tiny_rows(name, shape, device):
    check(name, *inputs(name, *shape, device=device), randn(shape[-1], device=device), atol=1e-4)


@every_norm
def test_a_nan_spoils_only_its_own_row(name, device, dtype):
    arrays = inputs(name, 9, 40, device=device, dtype=dtype)
    arrays[0][4, 7] = torch.nan
    y = as_tuple(check(name, *arrays))[0]
    assert y.isnan().all(-1).tolist() == [row == 4 for row in range(9)]


def test_every_16_bit_value_converts_exactly(device):
    for kind in (torch.float16, torch.bfloat16):
        x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(kind).reshape(-1, 64)
        halfway = x.roll(37, 0) * 2.0**-9
        for residual in (torch.zeros_like(x, dtype=torch.float32), halfway):
            total = sk.add_rms_norm(x, residual)[1]
            np.testing.assert_array_equal(total.double().cpu(), (x + residual).double().cpu())


def test_offsets_past_32_bits(large_gpu):
    x = torch.empty(360000, 12288, device=large_gpu, dtype=torch.float16).normal_()
    head, tail = sk.rms_norm(x[:3]), sk.rms_norm(x[-3:])
    sk.rms_norm(x, out=x)
    assert_same_bits((x[:3], x[-3:]), (head, tail))


def test_refusals_name_the_cause(device):
    x = randn(2, 3584, device=device, dtype=torch.float16)
    with pytest.raises(
        ValueError, match=r"^rms_norm: weight has shape \(3072,\), but x's last axis is 3584$"
    ):
        sk.rms_norm(x, randn(3072, device=device))
    with pytest.raises(ValueError, match=r"x has shape \(\), but must be \(..., width\)"):
        sk.layer_norm(x[0, 0])
    with pytest.raises(TypeError, match="residual is bfloat16, but must be float32 or x's type, float16"):
        sk.add_rms_norm(x, x.bfloat16())
    with pytest.raises(ValueError, match="residual_out shares memory with x"):
        sk.add_rms_norm(x, x.clone(), residual_out=x)
    with pytest.raises(TypeError, match="eps is of type str, but must be a number"):
        sk.rms_norm(x, eps="1e-6")
    for eps in (-1.0, float("nan"), float("inf")):
        with pytest.raises(ValueError, match=r"eps is .*, but must be finite and at least 0"):
            sk.rms_norm(x, eps=eps)
