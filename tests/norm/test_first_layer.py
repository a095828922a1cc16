"""The add_ forms without a residual."""

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import Poisoned, is_poison, randn, to_numpy
from helpers.checks import assert_close, assert_same_bits, check, reference

both_norms = pytest.mark.parametrize("name", ["add_rms_norm", "add_layer_norm"])


def plain(name):
    return getattr(sk, name.removeprefix("add_"))


@both_norms
@pytest.mark.sanitize
@pytest.mark.parametrize("width", [64, 1001])
def test_is_the_plain_norm_and_x(name, width, device, dtype):
    x, weight, bias = (randn(*shape, device=device, dtype=dtype) for shape in ((3, width), [width], [width]))
    x[0, :2] = torch.tensor([0.0, -0.0])
    assert_same_bits(check(name, x, None, weight, bias), (plain(name)(x, weight, bias), x))
    assert getattr(sk, name)(x, None)[1] is x


@both_norms
def test_in_place_and_into_a_wider_total(name, device):
    function, x = getattr(sk, name), randn(3, 64, device=device, dtype=torch.bfloat16)
    expected = plain(name)(x), x
    for alias in (lambda array: array, lambda array: array.view(3, 64)):
        own = x.clone()
        assert_same_bits(function(own, None, out=alias(own)), expected)
    own = x.clone()
    assert_same_bits(function(own, None, residual_out=own), expected)

    wide = Poisoned(x.float()).array
    y, total = function(x, None, residual_out=wide)
    assert total is wide
    assert_same_bits(total, x.float())
    assert_close(y, reference(name, x, None)[0])


def test_a_refused_call_writes_nothing(device):
    x = randn(3, 64, device=device, dtype=torch.float16)
    total = Poisoned(x).array
    with pytest.raises(ValueError, match="add_rms_norm: weight has shape"):
        sk.add_rms_norm(x, None, x[0, :5], residual_out=total)
    with pytest.raises(ValueError, match="residual_out has shape"):
        sk.add_rms_norm(x[:1], None, residual_out=total)
    with pytest.raises(TypeError, match="residual_out is float16"):
        sk.add_rms_norm(x.bfloat16(), None, residual_out=total)
    assert is_poison(total)


@both_norms
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_gradients_and_outputs_are_those_of_a_zero_residual(name, compiles, device):
    torch.compiler.reset()
    function = getattr(sk, name)
    ours = torch.compile(function, fullgraph=True, backend="aot_eager") if compiles else function
    x, weight = randn(3, 64, device=device).requires_grad_(), randn(64, device=device).requires_grad_()
    given = [randn(3, 64, device=device) for _ in range(2)]
    found = torch.autograd.grad(ours(x, None, weight), (x, weight), given)
    expected = function(x, torch.zeros_like(x), weight)
    torch.testing.assert_close(found, torch.autograd.grad(expected, (x, weight), given))
    with torch.no_grad():
        own, total = x.clone(), Poisoned(x).array
        ours(own, None, weight, out=own, residual_out=total)
        assert_same_bits((own, total), expected)


@both_norms
def test_numpy(name):
    x = to_numpy(randn(3, 64, device="cpu", dtype=torch.bfloat16))
    own, total = x.copy(), np.full(x.shape, np.nan, np.float32)
    getattr(sk, name)(own, None, out=own, residual_out=total)
    np.testing.assert_array_equal(total, x.astype(np.float32))
    np.testing.assert_allclose(own.astype(float), getattr(sk.reference, name)(x, None)[0], rtol=2**-7)


@both_norms
def test_jax(name):
    jax = pytest.importorskip("jax", reason="the jax extra is not installed")
    function, x = getattr(sk, name), jax.numpy.asarray(to_numpy(randn(3, 64, device="cpu")))

    def loss(x, residual):
        y, total = function(x, residual)
        return (y[:, :9] * total[:, 9:18]).sum()

    differentiated = jax.jit(jax.value_and_grad(loss))
    for found, expected in zip(differentiated(x, None), differentiated(x, 0 * x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    with pytest.raises(ValueError, match="residual_out cannot be written"):
        function(x, None, residual_out=x)
