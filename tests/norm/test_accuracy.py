"""16-bit results are within one unit in the last place, whatever the magnitude and the mean."""

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import randn
from helpers.checks import assert_within_one_unit, check, reference

WIDTHS = [5, 768, 4099, 2**20]


def scaled_rows(width, kind, device, mean=0.0):
    """A row for each magnitude that the type holds."""
    powers = [-5, -3, 0, 1] if kind == torch.float16 else [-15, -7, 0, 7, 15]
    magnitudes = torch.tensor(powers, device=device)[:, None].float()
    return ((randn(len(powers), width, device=device) + mean) * 10**magnitudes).to(kind)


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("eps", [0.0, 1e-6])
class TestEveryMagnitude:
    def test_rms_norm(self, kind, width, eps, device):
        x, weight = scaled_rows(width, kind, device), randn(width, device=device, dtype=kind)
        assert_within_one_unit(sk.rms_norm(x, weight, eps=eps), reference("rms_norm", x, weight, eps=eps))

    @pytest.mark.parametrize("norm_first", [False, True])
    def test_gated_rms_norm(self, norm_first, kind, width, eps, device):
        x, gate = scaled_rows(width, kind, device), scaled_rows(width, kind, device)
        options = {"eps": eps, "norm_first": norm_first}
        gate[:, 0] = gate[:, 0].abs()  # so that no row is all zeros
        y = sk.gated_rms_norm(x, gate, **options)
        assert_within_one_unit(y, reference("gated_rms_norm", x, gate, **options))

    @pytest.mark.parametrize("mean", [0, 0.45, 0.55, 3, 100])
    def test_layer_norm(self, mean, kind, width, eps, device):
        x = scaled_rows(width, kind, device, mean)
        weight, bias = randn(width, device=device, dtype=kind), randn(width, device=device, dtype=kind)
        values, scales, shifts = (tensor.double().cpu().numpy() for tensor in (x, weight, bias))
        deviations = np.sqrt(values.var(-1, keepdims=True) + eps)
        largest = np.maximum(
            np.abs(values).max(-1, keepdims=True) / deviations * np.abs(scales), np.abs(shifts)
        )
        y = sk.layer_norm(x, weight, bias, eps=eps)
        assert_within_one_unit(y, reference("layer_norm", x, weight, bias, eps=eps), largest)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("width", [100, 4096])
def test_squares_may_leave_the_range_of_float32(name, width, device):
    magnitudes = torch.tensor([1e-30, 1e-20, 1, 1e20, 1e33], device=device)
    check(name, randn(5, width, device=device) * magnitudes[:, None], eps=0.0)
    assert not sk.layer_norm(torch.full((2, width), 1e30, device=device)).any()
