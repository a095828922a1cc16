"""What every way of calling with PyTorch tensors shares: allocation, streams and autocast."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from surekern._frameworks.adapter import PLAIN_VALUES, Adapter
from surekern._operation import Arguments, Array, Operation, Output

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_dense(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and tensor.layout == torch.strided


def check_dense(label: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor) or is_dense(value):
        return
    if value.is_nested:
        raise TypeError(
            f"{label} is a nested tensor, but must be a dense one; pack its sequences end to end, and pass "
            "their offsets as cu_seqlens to a function that takes them, such as varlen_attention"
        )
    raise TypeError(f"{label} is sparse or opaque ({value.layout}), but must be dense; use .to_dense()")


def check_tensor(label: str, value: Any) -> None:
    """For the functions that take only PyTorch's arrays."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{label} is of type {type(value).__name__}, but must be a torch.Tensor")
    check_dense(label, value)


def check_all_dense(operation: Operation, arguments: Arguments) -> None:
    for name in operation.kinds:
        if isinstance(arguments[name], torch.Tensor) and not is_dense(arguments[name]):
            check_dense(f"{operation.name}: {name}", arguments[name])


def has_dtensors(values: Iterable[Any]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(value, module.DTensor) for value in values)


def autocast(operation: Operation, arguments: Arguments) -> Arguments:
    if not (operation.autocast and torch._C._is_any_autocast_enabled()):
        return arguments
    device_type = arguments[operation.first].device.type
    if not (device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type)):
        return arguments
    arguments = dict(arguments)
    for name in operation.autocast:
        value = arguments[name]
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64:
            arguments[name] = value.to(torch.get_autocast_dtype(device_type))
    return arguments


def needing_gradient(operation: Operation, arguments: Arguments) -> list[str]:
    if not (operation.differentiable and torch.is_grad_enabled()):
        return []
    return [
        name
        for name, value in arguments.items()
        if value is not None and isinstance(value, torch.Tensor) and value.requires_grad
    ]


def seed_on(device: torch.device | str) -> torch.Tensor:
    """From that device's generator, so a CUDA graph draws anew at each replay."""
    return torch.randint(2**63 - 1, (), device=device)


def _scratch(first: torch.Tensor, size: int) -> torch.Tensor:
    return first.new_empty(size, dtype=torch.uint8)


class TensorAdapter(Adapter):
    """Calls the binding, unseen by PyTorch."""

    array_types = (torch.Tensor,)
    direct_types = PLAIN_VALUES | PLAIN_TENSORS
    scratch = staticmethod(_scratch)

    def allocate(self, operation: Operation, output: Output, arguments: Arguments) -> torch.Tensor:
        first: torch.Tensor = arguments[operation.first]
        if output.like and isinstance(arguments[output.like], torch.Tensor):
            return torch.empty_like(arguments[output.like])
        if output.keeps_memory_order:
            return torch.empty_like(first)
        shape, dtype = operation.shape_of(output, arguments), operation.dtype_of(output, arguments)
        if shape is None and dtype is None and first.is_contiguous():
            return torch.empty_like(first)  # the quickest way to allocate
        native = getattr(torch, dtype, first.dtype) if dtype else first.dtype
        return first.new_empty(first.shape if shape is None else shape, dtype=native)

    def export(self, array: Array, label: str, writes: bool) -> Any:
        """For a call that PyTorch cannot follow, because another framework's array comes first."""
        check_dense(label, array)
        if (array.requires_grad and torch.is_grad_enabled()) or has_tangent(array):
            raise NotImplementedError(f"{label} needs a gradient, which would be lost; detach it")
        if array.is_neg() or torch._C._dispatch_keys(array).has(torch._C.DispatchKey.Python):
            raise TypeError(f"{label} is a lazy tensor or a subclass whose memory does not hold its values")
        if writes:
            increment_version(array)
        return array.detach()

    def using_stream(self, first: torch.Tensor, handle: int | None) -> AbstractContextManager[Any]:
        if handle is None or not first.is_cuda:
            return nullcontext()
        if handle in (0, 1):  # both name the default stream, and ExternalStream(0) would make a new one
            return torch.cuda.stream(torch.cuda.default_stream(first.device))
        return torch.cuda.stream(torch.cuda.ExternalStream(handle, first.device))

    def fresh_seed(self, first: Array) -> int:
        return int(seed_on("cpu"))


UNSEEN = TensorAdapter()
