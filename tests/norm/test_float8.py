import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import FLOAT8, LAYOUTS, as_tuple, is_poison, randn, to_numpy
from helpers.checks import assert_same_bits, assert_within_one_unit, reference, run


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"])
@pytest.mark.parametrize("width", [3, 111, 1024, 4099, 140001])
def test_matches_the_reference_and_saturates(name, width, device, dtype):
    rows = [randn(5, width, device=device, dtype=dtype) for _ in range(1 + name.startswith("add"))]
    weight = randn(width, device=device, dtype=dtype)
    y = as_tuple(run(name, *rows, weight, out_scale=0.004))[0]
    assert y.dtype == FLOAT8
    assert width < 100 or y.float().abs().max() == 448
    assert_within_one_unit(y, as_tuple(reference(name, *rows, weight, out_scale=0.004))[0])
    scale = torch.tensor([0.004], device=device)
    assert_same_bits(as_tuple(run(name, *rows, weight, out_scale=scale))[0], y)


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [111, 1024, 2056])
def test_any_layout_has_the_same_bits(width, device, dtype):
    x = randn(300, width, device=device, dtype=dtype)
    expected = sk.rms_norm(x, out_scale=0.1)
    for layout in LAYOUTS:
        assert_same_bits(sk.rms_norm(x, out_scale=0.1, out=layout(torch.zeros_like(expected))), expected)


def test_every_value_rounds_to_nearest_even(device):
    """Zero weights leave the bias, which holds every float16: float8's ties, subnormals and infinities."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).to(device)
    y = sk.rms_norm(torch.ones_like(values), -torch.zeros_like(values), values, out_scale=1.0)
    expected = values.cpu().float().clamp(-448, 448).to(FLOAT8)
    np.testing.assert_array_equal(y.cpu().float(), expected.float())


def test_numpy_gets_the_type_of_ml_dtypes():
    x = randn(3, 40, device="cpu")
    y, expected = sk.rms_norm(x.numpy(), out_scale=np.float32(0.5)), to_numpy(sk.rms_norm(x, out_scale=0.5))
    assert (y.dtype, y.tobytes()) == (expected.dtype, expected.tobytes())


def test_it_compiles(device):
    x = randn(3, 40, device=device)
    compiled = torch.compile(sk.add_rms_norm, fullgraph=True, backend="aot_eager")
    for scale in (0.5, torch.tensor(0.5, device=device)):
        assert_same_bits(compiled(x, x, out_scale=scale), sk.add_rms_norm(x, x, out_scale=0.5))


@pytest.mark.parametrize("scale", [0.0, -1.0, float("inf"), float("nan")])
def test_a_bad_scale_raises_or_gives_nan(scale, device):
    x, array = randn(3, 40, device=device), torch.tensor(scale, device=device)
    with pytest.raises(ValueError, match=r"out_scale is .*, but must be finite and at least 2\^-126"):
        sk.rms_norm(x, out_scale=scale)
    if device == "cuda":
        assert is_poison(sk.rms_norm(x, out_scale=array))
    else:
        with pytest.raises(ValueError, match=r"out_scale\[0\] is "):
            sk.rms_norm(x, out_scale=array)


def test_refusals_name_the_cause(device):
    x = randn(3, 40, device=device)
    with pytest.raises(
        TypeError, match="out is float32, but must be float8_e4m3fn, because there is an out_scale"
    ):
        sk.rms_norm(x, out_scale=1.0, out=x)
    with pytest.raises(TypeError, match="out is float8_e4m3fn, but that needs an out_scale"):
        sk.rms_norm(x, out=x.to(FLOAT8))
    with pytest.raises(TypeError, match="out is float8_e5m2, but must be float8_e4m3fn"):
        sk.rms_norm(x, out_scale=1.0, out=x.to(torch.float8_e5m2))
    with pytest.raises(ValueError, match=r"out_scale has shape \(3,\), but must be one element"):
        sk.rms_norm(x, out_scale=x[:, 0])
    with pytest.raises(TypeError, match="out_scale is float16, but must be float32"):
        sk.rms_norm(x, out_scale=x[0, 0].half())
