"""PyTorch tensors. Plain ones go straight to the binding, and traced ones through registered operators."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from surekern import _core
from surekern._frameworks.adapter import PLAIN_VALUES, Adapter
from surekern._operation import Array, Operation, Output
from surekern._streams import override

_PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})


def _scratch(first: torch.Tensor, size: int) -> torch.Tensor:
    return first.new_empty(size, dtype=torch.uint8)


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def autocast(operation: Operation, inputs: Sequence[Any]) -> list[Any]:
    inputs, device_type = list(inputs), inputs[0].device.type
    if operation.autocast and device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type):
        for position in operation.autocast:
            value = inputs[position]
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64:
                inputs[position] = value.to(torch.get_autocast_dtype(device_type))
    return inputs


def needs_gradient(operation: Operation, values: Sequence[Any]) -> bool:
    if not (operation.differentiable and torch.is_grad_enabled()):
        return False
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


class TorchAdapter(Adapter):
    array_types = (torch.Tensor,)
    direct_types = PLAIN_VALUES | _PLAIN_TENSORS
    scratch = staticmethod(_scratch)

    def run(self, operation: Operation, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
        values = (*inputs, *outs)
        others = [value for value in values if type(value) not in self.direct_types]
        # DLPack's exchange table would bypass all that PyTorch has to see.
        is_traced = any(isinstance(v, torch.Tensor) for v in others) or operation.shortcut.is_traced(values)
        if not (is_traced or operation.shortcut.is_observed(values)):
            return self._run_unobserved(operation, inputs, outs)
        if operation.has_state:
            raise operation.untraceable()
        with self.using_stream(inputs[0], override.handle):
            if is_traced or others:
                from surekern._frameworks.torch_operators import call_operator_eagerly

                return call_operator_eagerly(operation, inputs, outs)
            inputs = autocast(operation, inputs)
            if not needs_gradient(operation, values):
                return self._run_unobserved(operation, inputs, outs)
            from surekern._frameworks.torch_autograd import call_with_gradient

            return call_with_gradient(operation, inputs, outs)

    def _run_unobserved(self, operation: Operation, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
        results = Adapter.run(self, operation, inputs, outs)
        # Autograd must learn that a tensor which it saved has been overwritten.
        for written in (*outs, *results[len(outs) :]):
            if type(written) in _PLAIN_TENSORS:
                increment_version(written)
        return results

    def allocate(self, operation: Operation, output: Output, inputs: Sequence[Any]) -> torch.Tensor:
        first: torch.Tensor = inputs[0]
        if output.like or output.keeps_memory_order:
            return torch.empty_like(inputs[operation.position[output.like]] if output.like else first)
        shape, dtype = operation.shape_of(output, inputs), operation.dtype_of(output, inputs)
        if shape is None and dtype is None and first.is_contiguous():
            return torch.empty_like(first)  # the quickest way to allocate
        native = getattr(torch, dtype, first.dtype) if dtype else first.dtype
        return first.new_empty(first.shape if shape is None else shape, dtype=native)

    def export(self, array: Array, label: str, writes: bool) -> Any:
        """For a call that PyTorch cannot follow, because another framework's array comes first."""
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
        return int(torch.randint(2**63 - 1, (), device="cpu"))


ADAPTER = TorchAdapter()
_core.lend_torch(
    SimpleNamespace(
        tensor=torch.Tensor,
        parameter=torch.nn.Parameter,
        is_grad_enabled=torch.is_grad_enabled,
        is_autocasting=torch._C._is_any_autocast_enabled,
        has_dispatch_modes=torch._C._len_torch_dispatch_stack,
        has_transforms=torch._C._are_functorch_transforms_active,
        is_tracing=torch._C._is_tracing,
        forward_ad=forward_ad,
        stream_override=override,
        is_neg=torch.Tensor.is_neg,
        empty_like=torch.empty_like,
        increment_versions=torch._C._increment_version,
        complete=ADAPTER.complete,
        scratch=_scratch,
    )
)
