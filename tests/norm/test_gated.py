import pytest
import torch

import surekern as sk
from helpers.arrays import offset, randn
from helpers.checks import assert_close, assert_same_bits, check, run

either_gating = pytest.mark.parametrize("norm_first", [False, True])


@either_gating
@pytest.mark.parametrize(
    ("width", "group_size"),
    [(1, None), (72, 8), (111, 37), (120, 1), (4096, 512), (4099, None), (5120, 5120), (70000, None)],
)
def test_matches_the_reference(norm_first, width, group_size, device, dtype):
    where = {"device": device, "dtype": dtype}
    x, gate = randn(2, 3, width, **where), randn(2, 3, width, **where, scale=3)
    for weight in (None, randn(width, **where), offset(randn(width, device=device))):
        check("gated_rms_norm", x, gate, weight, norm_first=norm_first, group_size=group_size)


@pytest.mark.sanitize
@either_gating
@pytest.mark.parametrize("size", [64, 111, 2048])
def test_a_group_has_the_bits_of_a_row(norm_first, size, device):
    where = {"device": device, "dtype": torch.bfloat16}
    projected, weight = randn(5, 6 * size + 8, **where), randn(3 * size, **where)
    gate, x, _ = projected.split([3 * size, 3 * size, 8], -1)
    groups = zip(x.split(size, -1), gate.split(size, -1), weight.split(size), strict=True)
    expected = torch.cat([sk.gated_rms_norm(*group, norm_first=norm_first) for group in groups], -1)
    assert_same_bits(run("gated_rms_norm", x, gate, weight, norm_first=norm_first, group_size=size), expected)
    assert_same_bits(
        sk.gated_rms_norm(x, gate, weight, norm_first=norm_first, group_size=size, out=x), expected
    )


def test_agrees_with_pytorch(device):
    x, gate, weight = randn(4, 96, device=device), randn(4, 96, device=device), randn(96, device=device)
    factors, norm = torch.nn.functional.silu(gate), torch.nn.functional.rms_norm
    assert_close(sk.gated_rms_norm(x, gate, weight), norm(x * factors, [96], weight, 1e-6).cpu())
    assert_close(
        sk.gated_rms_norm(x, gate, weight, norm_first=True), (norm(x, [96], weight, 1e-6) * factors).cpu()
    )


@pytest.mark.parametrize(
    ("shape", "group_size"), [((0, 16), 4), ((3, 0), 4), ((3, 0), None), ((2, 140000), 2)]
)
def test_empty_arrays_and_many_groups(shape, group_size, device):
    x, gate = randn(*shape, device=device), randn(*shape, device=device)
    check("gated_rms_norm", x, gate, randn(shape[1], device=device), group_size=group_size)


def test_refusals_name_the_cause(device):
    x = randn(2, 96, device=device)
    for size in (0, -32, 64):
        with pytest.raises(ValueError, match=f"group_size is {size}, but must be positive and divide .* 96"):
            sk.gated_rms_norm(x, x, group_size=size)
    with pytest.raises(TypeError, match="gate is float16, but x is float32"):
        sk.gated_rms_norm(x, x.half())
    with pytest.raises(TypeError, match="gate is missing"):
        sk.gated_rms_norm(x, None)
    with pytest.raises(ValueError, match=r"weight has shape \(32,\), but x's last axis is 96"):
        sk.gated_rms_norm(x, x, x[0, :32], group_size=32)
    with pytest.raises(ValueError, match="out shares memory with gate"):
        sk.gated_rms_norm(x.clone(), x, out=x)
