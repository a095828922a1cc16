import pytest
import torch

import surekern as sk
from helpers import torch_definitions
from helpers.arrays import FLOAT8, LAYOUTS, Poisoned, offset, randn
from helpers.checks import assert_close, assert_same_bits, check, reference, run
from helpers.gradients import check_gradients, gradients

pytestmark = pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [1, 7, 64, 333, 8200])
def test_halves_of_one_array(width, activation, device, dtype):
    gate, up = randn(3, 5, 2 * width, device=device, dtype=dtype, scale=3).chunk(2, -1)
    expected = check("gated_activation", gate, up, activation=activation)
    check_gradients("gated_activation", gate, up, activation=activation)
    before = up.clone()
    assert sk.gated_activation(gate, up, activation=activation, out=gate) is gate
    assert_same_bits((gate, up), (expected, before))


@pytest.mark.sanitize
def test_an_element_has_the_same_bits_at_any_address_and_in_any_layout(activation, device, dtype):
    gate, up = (randn(3, 88, device=device, dtype=dtype) for _ in range(2))
    expected = sk.gated_activation(gate, up, activation=activation)
    for layout in LAYOUTS:
        assert_same_bits(sk.gated_activation(layout(gate), layout(up), activation=activation), expected)
    for skew in range(8):
        out = offset(Poisoned(gate).array, 3)
        sk.gated_activation(offset(gate, skew), offset(up, 7 - skew), activation=activation, out=out)
        assert_same_bits(out, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_finite_gate_is_rounded_once(activation, device, dtype):
    gate = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    gate = gate[gate.isfinite()].to(device)
    up, limits = torch.full_like(gate, 0.71), torch.finfo(dtype)
    found = run("gated_activation", gate, up, activation=activation)
    # Half a unit, also far into the negative tail, where 1 + erf and 1 + tanh would cancel.
    least = max(limits.tiny * limits.eps / 2, 1e-35)
    assert_close(
        found, reference("gated_activation", gate, up, activation=activation), 0.505 * limits.eps, least
    )


def test_float32_keeps_its_precision_in_the_tail(activation, device):
    gate = torch.linspace(-8, 8, 100001, device=device)
    check("gated_activation", gate, torch.ones_like(gate), activation=activation, rtol=2e-5, atol=0)
    check("gated_activation", gate / 4, torch.ones_like(gate), activation=activation, rtol=1e-6, atol=0)


def test_huge_gates_have_slopes_of_0_and_1_and_a_nan_stays(activation, device):
    gate = torch.tensor([-3e38, -1e20, -200, 200, 1e20, 3e38, torch.nan], device=device)
    ones = torch.ones_like(gate)
    of_gate, of_up = gradients(sk.gated_activation, [gate, ones], {"activation": activation}, [ones])
    assert_close(of_gate, [0, 0, 0, 1, 1, 1, torch.nan])
    assert_close(of_up, gate.relu().cpu().numpy())


@pytest.mark.parametrize("width", [64, 333])
def test_float8_saturates(width, activation, device, dtype):
    gate, up = (randn(9, width, device=device, dtype=dtype, scale=4) for _ in range(2))
    found = run("gated_activation", gate, up, activation=activation, out_scale=0.05)
    assert (found.dtype, float(found.float().abs().max())) == (FLOAT8, 448)
    assert_close(
        found, reference("gated_activation", gate, up, activation=activation, out_scale=0.05), 0.063, 2**-10
    )


def test_the_reference_is_pytorchs(activation):
    gate, up = (randn(500, device="cpu", scale=3).double() for _ in range(2))
    expected = torch_definitions.gated_activation(gate, up, activation=activation)
    assert_close(expected, reference("gated_activation", gate, up, activation=activation), 1e-12, 1e-12)


def test_another_activation_is_refused(activation, device):
    x = randn(4, device=device)
    with pytest.raises(
        ValueError, match=r"^gated_activation: activation is .* 'silu', 'gelu' or 'gelu_tanh'"
    ):
        sk.gated_activation(x, x, activation=activation.upper())
