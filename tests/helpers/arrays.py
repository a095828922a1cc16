"""Inputs, their layouts, and poison. PyTorch carries the arrays on both devices."""

import ml_dtypes
import pytest
import torch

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
