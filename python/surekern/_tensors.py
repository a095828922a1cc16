"""What the code between a PyTorch model and surekern's functions asks of tensors. Any may be None."""

from functools import reduce
from typing import Any

import torch


def needs_gradient(*arrays: Any) -> bool:
    return torch.is_grad_enabled() and any(array is not None and array.requires_grad for array in arrays)


def alike(*arrays: Any) -> list[Any]:
    """In one type that holds them all."""
    dtype = reduce(torch.promote_types, [array.dtype for array in arrays if array is not None])
    return [None if array is None else array.to(dtype) for array in arrays]
