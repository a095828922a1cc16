"""Gradients in PyTorch, from each operation's description of its backward pass."""

from collections.abc import Sequence
from typing import Any

import torch

from surekern._frameworks.gradients import check_gradients_exist, input_gradients
from surekern._frameworks.torch_tensors import UNSEEN
from surekern._operation import Arguments, Operation


def refuse_in_place(operation: Operation) -> NotImplementedError:
    return operation.no_gradient(
        "a call that writes in place has none; use torch.no_grad(), or detach its arguments"
    )


def save(operation: Operation, context: Any, values: Arguments) -> None:
    """Keep what `differentiate` needs of a call's inputs and results, and no more."""
    context.set_materialize_grads(False)
    context.refusal = operation.why_no_gradient(values)
    context.wanted = [operation.wants(output, values) for output in operation.outputs]
    first_result = values[operation.outputs[0].name]
    context.first_result = first_result.shape, first_result.dtype
    kept = operation.to_save(values)
    tensors = {name: value for name, value in kept.items() if isinstance(value, torch.Tensor)}
    context.constants = {name: value for name, value in kept.items() if name not in tensors}
    context.tensor_names = list(tensors)
    context.save_for_backward(*tensors.values())


def _in_memory(gradient: torch.Tensor) -> torch.Tensor:
    """Some of PyTorch's derivatives are zeros that have no address."""
    if not gradient._is_zerotensor():
        return gradient
    return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)


def differentiate(
    operation: Operation, context: Any, gradients: Sequence[torch.Tensor | None], needed: Sequence[bool]
) -> list[torch.Tensor | None]:
    """From the results' gradients to those of the inputs that are `needed`."""
    pairs = zip(gradients, context.wanted, strict=True)
    given = [_in_memory(gradient) if wanted and gradient is not None else None for gradient, wanted in pairs]
    first_given = next((gradient for gradient in given if gradient is not None), None)
    if first_given is None:
        return [None] * len(needed)
    names = [name for name, is_needed in zip(operation.inputs, needed, strict=True) if is_needed]
    check_gradients_exist(operation, context.refusal, names)
    if given[0] is None:
        shape, dtype = context.first_result
        given[0] = first_given.new_zeros(shape, dtype=dtype)
    saved = {**context.constants, **dict(zip(context.tensor_names, context.saved_tensors, strict=True))}
    found = input_gradients(operation, saved, given)
    return [found[name] if name in names else None for name in operation.inputs]


class _PlainCall(torch.autograd.Function):
    """For plain tensors outside any tracing. An operator would cost the host several times as much."""

    @staticmethod
    def forward(context: Any, operation: Operation, *inputs: Any) -> tuple[Any, ...]:
        arguments = dict.fromkeys(operation.kinds)
        arguments.update(zip(operation.inputs, inputs, strict=True))
        values = UNSEEN.run(operation, arguments)
        save(operation, context, values)
        results: list[Any] = [values[output.name] for output in operation.outputs]
        context.operation, context.first_strides = operation, results[0].stride()
        return tuple(results)

    @staticmethod
    def backward(context: Any, first: torch.Tensor | None, *rest: torch.Tensor | None) -> tuple[Any, ...]:
        # A sum's gradient is broadcast, and a copy takes less than a kernel would lose on that layout.
        if first is not None and 0 in first.stride():
            first = first.new_empty_strided(first.shape, context.first_strides).copy_(first)
        return None, *differentiate(context.operation, context, (first, *rest), context.needs_input_grad[1:])


def call_with_gradient(operation: Operation, arguments: Arguments) -> Arguments:
    if operation.writes_in_place(arguments):
        raise refuse_in_place(operation)
    inputs = map(operation.wanting_saved(arguments).__getitem__, operation.inputs)
    results = _PlainCall.apply(operation, *inputs)  # type: ignore[no-untyped-call]
    return operation.only_wanted(results, arguments)
