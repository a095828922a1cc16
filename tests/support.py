"""Inputs, layouts and comparison with the float64 reference. PyTorch carries the arrays on both devices."""

import ml_dtypes
import numpy as np
import pytest
import torch

import surekern as sk

FLOATS = [torch.float16, torch.bfloat16, torch.float32]
FLOAT8 = torch.float8_e4m3fn
_GUARD = 64


def randn(*shape, device, dtype=torch.float32, scale=1.0):
    """The same values on every device."""
    return (torch.randn(shape) * scale).to(dtype).to(device)


def to_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().cpu().contiguous().clone()
    if value.dtype == torch.bfloat16:
        return value.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    if value.dtype == torch.float8_e4m3fn:
        return value.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
    return value.numpy()


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def map_arguments(function, args, kwargs):
    return [function(value) for value in args], {name: function(value) for name, value in kwargs.items()}


def poison_value(dtype):
    return torch.nan if dtype.is_floating_point else -77


def is_poison(tensor):
    return bool(
        (tensor.float().isnan() if tensor.is_floating_point() else tensor == poison_value(tensor.dtype)).all()
    )


class Poisoned:
    """An output full of poison, with the memory order of `like`, between two poisoned margins."""

    def __init__(self, like):
        self.memory = like.new_full((like.numel() + 2 * _GUARD,), poison_value(like.dtype))
        self.array = self.memory.as_strided(like.shape, torch.empty_like(like).stride(), _GUARD)

    def margins_are_intact(self):
        return is_poison(self.memory[:_GUARD]) and is_poison(self.memory[-_GUARD:])


def offset(tensor, elements=1):
    """A copy that starts `elements` past an aligned address."""
    memory = tensor.new_empty(tensor.numel() + elements)
    return memory.as_strided(tensor.shape, torch.empty_like(tensor).stride(), elements).copy_(tensor)


def padded(tensor, elements=8):
    """A copy whose rows have NaN between them."""
    wider = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + elements), poison_value(tensor.dtype))
    return wider[..., : tensor.shape[-1]].copy_(tensor)


def spread(tensor):
    """A copy with NaN between its elements."""
    return tensor.new_full((*tensor.shape, 2), poison_value(tensor.dtype))[..., 0].copy_(tensor)


def transposed(tensor):
    """A copy with the last two axes swapped in memory."""
    return tensor.mT.clone(memory_format=torch.contiguous_format).mT if tensor.ndim >= 2 else tensor.clone()


LAYOUTS = [torch.clone, offset, padded, lambda tensor: padded(tensor, 3), spread, transposed]


either_order = pytest.mark.parametrize("order", [torch.clone, transposed], ids=["as-given", "transposed"])


def bits_of(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def assert_same_bits(actual, expected):
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert torch.equal(bits_of(got), bits_of(wanted))


def assert_holds_the_bits_of(array, tensor):
    """Of a NumPy array."""
    expected = to_numpy(tensor)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert array.tobytes() == expected.tobytes()


def assert_close(actual, expected, rtol=None, atol=4e-6):
    """By default within one unit in the last place for 16-bit types."""
    rtol = max(torch.finfo(actual.dtype).eps, 4e-6) if rtol is None else rtol
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(
        actual.double().cpu().numpy(), np.asarray(expected, np.float64), rtol=rtol, atol=atol
    )


def assert_within_one_unit(actual, expected, largest_term=0.0):
    """Of the rounded reference, plus 2^-22 of the largest term where terms cancel."""
    limits = torch.finfo(actual.dtype)
    rounded = torch.from_numpy(np.asarray(expected)).to(actual.dtype).double().numpy()
    unit = limits.eps * 2.0 ** np.floor(np.log2(np.maximum(np.abs(rounded), limits.tiny)))
    excess = np.abs(actual.double().cpu().numpy() - rounded) / (unit + 2.0**-22 * largest_term)
    assert excess.max() <= 1


def reference(name, *args, **kwargs):
    args, kwargs = map_arguments(to_numpy, args, kwargs)
    return getattr(sk.reference, name)(*args, **kwargs)


def output_keywords(name, arrays):
    """How a function takes an array for each of its results."""
    if len(arrays) < 2:
        return dict(zip(["out"], arrays, strict=False))
    if name.endswith(("attention", "sample")):
        return {"out": tuple(arrays)}
    return {"out": arrays[0], "state_out" if name == "causal_conv1d" else "residual_out": arrays[1]}


def run(name, *args, **kwargs):
    """Call a function, then again into poisoned outputs, which must get the same bits and nothing beside."""
    function = getattr(sk, name)
    results = function(*args, **kwargs)
    outs = [Poisoned(result) for result in as_tuple(results)]
    returned = function(*args, **kwargs, **output_keywords(name, [out.array for out in outs]))
    assert all(got is out.array for got, out in zip(as_tuple(returned), outs, strict=True))
    assert_same_bits(returned, results)
    assert all(out.margins_are_intact() for out in outs)
    return results


def check(name, *args, rtol=None, atol=4e-6, **kwargs):
    """`run`, and compare with the reference."""
    results = run(name, *args, **kwargs)
    for actual, expected in zip(as_tuple(results), as_tuple(reference(name, *args, **kwargs)), strict=True):
        assert_close(actual, expected, rtol, atol)
    return results


def check_attention(q, k, v, *offsets, name="attention", **options):
    """The weights are rounded to q's type before they multiply the values, which bounds the error."""
    out, lse = run(name, q, k, v, *offsets, return_lse=True, **options)
    expected_out, expected_lse = reference(name, q, k, v, *offsets, return_lse=True, **options)
    scale = options.get("v_scale")
    largest = float(v.float().nan_to_num().abs().max()) if v.numel() else 0.0
    largest *= 1 if scale is None else float(torch.as_tensor(scale).max())
    assert_close(out, expected_out, atol=max(torch.finfo(q.dtype).eps / 4, 2e-6) * largest)
    assert_close(lse, expected_lse, rtol=1e-5, atol=1e-4)
    return out, lse


def record_calls(monkeypatch, names):
    """Notes each call of these surekern functions as (name, args, kwargs)."""
    calls = []
    for name in names:
        function = getattr(sk, name)
        monkeypatch.setattr(
            sk, name, lambda *a, _name=name, _f=function, **k: calls.append((_name, a, k)) or _f(*a, **k)
        )
    return calls
