"""Eager calls with PyTorch tensors: straight to the binding, through autograd, or through an operator."""

from types import SimpleNamespace

import torch
from torch.autograd import forward_ad, profiler
from torch.autograd.graph import increment_version

from surekern import _core, _frameworks
from surekern._frameworks import run
from surekern._frameworks.adapter import PLAIN_VALUES
from surekern._frameworks.torch_autograd import call_with_gradient
from surekern._frameworks.torch_tensors import (
    PLAIN_TENSORS,
    UNSEEN,
    TensorAdapter,
    autocast,
    check_all_dense,
    has_dtensors,
    is_dense,
    seed_on,
)
from surekern._operation import Arguments, Operation, Placeholder
from surekern._streams import override


class TorchAdapter(TensorAdapter):
    def run(self, operation: Operation, arguments: Arguments) -> Arguments:
        first, tensors = arguments[operation.first], _tensors(arguments)
        if is_meta := _any_unusual(tensors):
            check_all_dense(operation, arguments)  # which refuses the other unusual kinds
        if has_dtensors(tensors):
            from surekern._frameworks.torch_sharding import call_on_shards_eagerly

            with self.using_stream(first, override.handle):
                return call_on_shards_eagerly(operation, arguments)
        if operation.backward and arguments.get("seed") is Placeholder.FRESH_SEED:
            # The same with and without autograd, because checkpointing runs a call both ways.
            with self.using_stream(first, override.handle):
                return run(operation, arguments | {"seed": seed_on(first.device)})
        if not profiler._is_profiler_enabled:
            return self._route(operation, arguments, is_meta)
        with torch._C._profiler._RecordFunctionFast(f"surekern::{operation.name}", tensors):
            if not is_meta and operation.shortcut.run(operation, arguments):
                return arguments
            return self._route(operation, arguments, is_meta)

    def has_unusual_arrays(self, arguments: Arguments) -> bool:
        return _any_unusual(_tensors(arguments))

    def _route(self, operation: Operation, arguments: Arguments, is_meta: bool) -> Arguments:
        others = [value for value in arguments.values() if type(value) not in self.direct_types]
        # DLPack's exchange table would bypass all that PyTorch has to see.
        has_subclass = any(isinstance(value, torch.Tensor) for value in others)
        is_traced = is_meta or has_subclass or operation.shortcut.is_traced(arguments)
        if not (is_traced or operation.shortcut.is_observed(arguments)):
            return _run_unobserved(operation, arguments)
        if operation.has_state:
            raise operation.untraceable()
        with self.using_stream(arguments[operation.first], override.handle):
            if is_traced or others:
                # On first use, because registering them imports PyTorch's compiler.
                from surekern._frameworks.torch_operators import call_operator_eagerly

                return call_operator_eagerly(operation, arguments)
            return _run_observed(operation, arguments)


def _tensors(arguments: Arguments) -> list[torch.Tensor]:
    values = arguments.values()
    # `isinstance` is slow to say no to a tensor's class.
    return [each for each in values if type(each) not in PLAIN_VALUES and isinstance(each, torch.Tensor)]


def _any_unusual(tensors: list[torch.Tensor]) -> bool:
    return any(tensor.is_meta or not is_dense(tensor) for tensor in tensors)


def _run_observed(operation: Operation, arguments: Arguments) -> Arguments:
    arguments = autocast(operation, arguments)
    if kind := operation.shortcut.kind_for_autograd(arguments):
        return call_with_gradient(operation, arguments, kind)
    return _run_unobserved(operation, arguments)


def _run_unobserved(operation: Operation, arguments: Arguments) -> Arguments:
    results = UNSEEN.run(operation, arguments)
    # Autograd must learn that a tensor which it saved has been overwritten.
    for name in operation.written:
        if type(arguments[name]) in PLAIN_TENSORS:
            increment_version(arguments[name])
    return results


ADAPTER = TorchAdapter()
_frameworks.profiler = profiler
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
        allocate_missing=UNSEEN.allocate_missing,
        scratch=UNSEEN.scratch,
        run_observed=_run_observed,
    )
)
