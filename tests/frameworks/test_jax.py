import numpy as np
import pytest
import torch

import surekern as sk
from cases import convert_tensors, every_case
from support import as_tuple, randn, to_numpy

jax = pytest.importorskip("jax", reason="the jax extra is not installed")


@pytest.fixture
def to_jax(device):
    try:
        target = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("JAX sees no GPU")
    return lambda tensor: jax.device_put(to_numpy(tensor), target)


def assert_as_with_torch(results, expected):
    for result, tensor in zip(as_tuple(results), as_tuple(expected), strict=True):
        wanted = to_numpy(tensor.int() if tensor.dtype == torch.int64 else tensor)
        assert isinstance(result, jax.Array)
        assert next(iter(result.devices())).platform == ("gpu" if tensor.is_cuda else "cpu")
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        assert np.asarray(result).tobytes() == wanted.tobytes()


def test_rms_norm_under_jit(to_jax, device, dtype):
    jitted = jax.jit(lambda x, weight: -sk.rms_norm(x * 2, weight, eps=1e-3))
    for _ in range(4):  # later calls may replay a command buffer
        x, weight = randn(5, 200, device=device, dtype=dtype), randn(200, device=device)
        assert_as_with_torch(jitted(to_jax(x), to_jax(weight)), -sk.rms_norm(x * 2, weight, eps=1e-3))


@every_case
@pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])
def test_every_function_runs_from_its_description(case, jit, to_jax, device):
    args, kwargs = case.arguments(device)
    arrays, keywords = convert_tensors(to_jax, args, kwargs)

    def call(*arrays):
        return case.function(*arrays, **keywords)

    assert_as_with_torch((jax.jit(call) if jit else call)(*arrays), case.call(args, kwargs))
    assert_as_with_torch(tuple(arrays), tuple(args))


def test_vmap_equals_a_loop(to_jax, device):
    x, weights = randn(3, 4, 32, device=device), randn(3, 32, device=device)
    expected = torch.stack([sk.rms_norm(x[i], weights[i]) for i in range(3)])
    assert_as_with_torch(jax.vmap(sk.rms_norm)(to_jax(x), to_jax(weights)), expected)


def test_settings_may_be_lists_and_64_bit_numbers(to_jax, device):
    logits = torch.zeros(2, 100000, device=device)
    settings = {"top_p": [0.5, 0.9], "seed": [2**64 - 1, 2**40], "step": 2**33}
    assert_as_with_torch(sk.sample(to_jax(logits), **settings), sk.sample(logits, **settings))
    assert sk.sample(to_jax(logits)).tolist() != sk.sample(to_jax(logits)).tolist()


def test_refusals(to_jax, device):
    x = to_jax(randn(2, 8, device=device))
    with pytest.raises(NotImplementedError, match="rms_norm: a gradient is needed"):
        jax.grad(lambda x: sk.rms_norm(x).sum())(x)
    with pytest.raises(ValueError, match=r"weight has shape \(3,\), but x's last axis is 8"):
        jax.jit(sk.rms_norm)(x, x[0, :3])
    with pytest.raises(ValueError, match=r"top_p\[1\] is 2"):
        jax.jit(lambda x: sk.sample(x, top_p=[0.5, 2], seed=1))(x)
    for frozen in (lambda: jax.jit(sk.sample)(x), jax.jit(lambda: sk.sample(x))):
        with pytest.raises(ValueError, match="seed is None"):
            frozen()
    for first in (x, np.ones((2, 8), np.float32)):
        with pytest.raises(ValueError, match="out cannot be written, because JAX arrays are immutable"):
            sk.rms_norm(first, out=x)
    with pytest.raises(ValueError, match="pass return_state=True"):
        sk.causal_conv1d_update(x, x[..., None], x.T)


def test_a_sampler_works_eagerly_and_refuses_tracing(to_jax, device):
    logits = randn(2, 1000, device=device)
    array = to_jax(logits)
    sampler = sk.Sampler(4, next(iter(array.devices())))
    for seed in (1, 2):
        sampler.setup([3, 1], seed=seed)
        for step in range(3):
            expected = sk.sample(logits, seed=[seed] * 2, step=step)
            assert sampler.sample(array, [3, 1]).tolist() == expected.tolist()
    with pytest.raises(TypeError, match="a sampler changes its own state, so it cannot be traced"):
        jax.jit(lambda: sampler.sample(array, [3, 1]))()
    if device == "cuda":
        with pytest.raises(ValueError, match="logits is on cuda:0, but the sampler is on cpu"):
            sk.Sampler(4).sample(array)
