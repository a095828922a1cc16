"""How every stand-in treats autocast, gradients and what it cannot serve."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from surekern._frameworks.torch_tensors import check_dense
from surekern._tensors import needs_gradient

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def unserved(function: str, argument: str, reason: str) -> NotImplementedError:
    return NotImplementedError(f"{function}: surekern does not serve {argument}, because {reason}")


def check_shape(function: str, name: str, array: torch.Tensor, *shape: int | str) -> None:
    """For an array that is rearranged before surekern's own checks see it. A word stands for any size."""
    check_dense(f"{function}: {name}", array)
    if array.ndim != len(shape) or any(
        not isinstance(wanted, str) and size != wanted
        for size, wanted in zip(array.shape, shape, strict=True)
    ):
        raise ValueError(
            f"{function}: {name} has shape {tuple(array.shape)}, but must be ({', '.join(map(str, shape))})"
        )


def in_given_types(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """The originals ignore autocast, and their callers count on that to keep a layer in float32."""

    @wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if not torch._C._is_any_autocast_enabled():
            return function(*args, **kwargs)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return function(*args, **kwargs)

    return call


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, name: str, call: Callable[[], Any], *_: torch.Tensor) -> Any:
        context.function, results = name, call()
        return tuple(map(torch.detach, results)) if isinstance(results, tuple) else results.detach()

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise NotImplementedError(f"{context.function}: a gradient is needed, but it has no backward pass")


_record: Any = _NoBackward.apply


def without_backward(function: Callable[_Parameters, Any]) -> Callable[_Parameters, Any]:
    """The originals decode outside `torch.no_grad()` too. Where they drop a gradient, `backward()` raises."""

    @wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if not needs_gradient(*tensors):
            return function(*args, **kwargs)
        return _record(function.__name__, lambda: function(*args, **kwargs), *tensors)

    return in_given_types(call)
