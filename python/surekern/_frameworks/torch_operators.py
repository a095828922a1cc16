"""Each operation as two `torch.library` operators, for tracing and for tensor subclasses.

One returns new tensors; the other, `<name>_into`, writes into given ones. An argument that may be a number
or a tensor is two arguments of the operator, of which one is None. Dynamo traces `call_operator`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from surekern._frameworks.adapter import FROZEN_LIST
from surekern._frameworks.lists import as_signed, is_list
from surekern._frameworks.torch import ADAPTER, autocast, has_tangent, needs_gradient
from surekern._frameworks.torch_autograd import differentiate, refuse_in_place, save
from surekern._frameworks.tracing import check_without_data, describe_results
from surekern._operation import OPERATIONS, PER_ROW, Kind, Operation, Placeholder

_SCHEMAS = {
    Kind.ARRAY: "Tensor? {name}",
    Kind.UPDATED_ARRAY: "Tensor({name}!) {name}",
    Kind.INTEGERS: "Tensor? {name}, SymInt? {name}_number",
    Kind.COUNTERS: "Tensor? {name}, SymInt? {name}_number",
    Kind.REALS: "Tensor? {name}, float? {name}_number",
    Kind.INTEGER: "SymInt? {name}",
    Kind.REAL: "float? {name}",
    Kind.FLAG: "bool {name}",
    Kind.TEXT: "str? {name}",
}


def call_operator(operation: Operation, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
    inputs = autocast(operation, inputs)
    has_gradient = needs_gradient(operation, (*inputs, *outs))
    arguments = []
    for kind, value in zip(
        operation.kinds, operation.wanting_saved(inputs) if has_gradient else inputs, strict=True
    ):
        arguments += _split(kind, value, inputs[0].device) if kind in PER_ROW else [value]

    if not operation.updated and all(out is None for out in outs):
        results = getattr(torch.ops._surekern, operation.name)(*arguments)
        return operation.only_wanted(results if len(outs) > 1 else [results], inputs)

    if has_gradient:
        raise refuse_in_place(operation)
    results = ADAPTER.complete(operation, inputs, outs)
    getattr(torch.ops._surekern, operation.name + "_into")(*arguments, *results)
    return results + [inputs[position] for position in operation.updated]


def call_operator_eagerly(operation: Operation, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
    """`call_operator`, after the checks that Dynamo could not trace."""
    inputs = autocast(operation, [v.item() if isinstance(v, np.generic) else v for v in inputs])
    on_gpu, is_symbolic = inputs[0].is_cuda, False
    for position, value in enumerate((*inputs, *outs)):
        label = f"{operation.name}: {operation.names[position]}"
        if isinstance(value, torch.Tensor):
            if operation.differentiable and has_tangent(value):
                raise operation.no_gradient("surekern has no forward mode")
            is_symbolic |= any(isinstance(size, (torch.SymInt, torch.Tensor)) for size in value.shape)
        elif hasattr(value, "__dlpack__"):
            raise TypeError(
                f"{label} is of type {type(value).__name__}, "
                "but under autograd, autocast or tracing every array must be a torch.Tensor"
            )
        elif on_gpu and is_list(operation, position, value) and torch.cuda.is_current_stream_capturing():
            raise ValueError(label + FROZEN_LIST)
        is_symbolic |= isinstance(value, (torch.SymInt, torch.SymFloat))
    if not is_symbolic:
        results = describe_results(operation, inputs)
        given = [result if out is None else out for result, out in zip(results, outs, strict=True)]
        check_without_data(operation, inputs, given, on_gpu)
    return call_operator(operation, inputs, outs)


def _split(kind: Kind, value: Any, device: torch.device) -> list[Any]:
    """As (tensor, number)."""
    if value is Placeholder.FRESH_SEED:
        return [torch.randint(2**63 - 1, (), device=device), None]
    if value is None or isinstance(value, torch.Tensor):
        return [value, None]
    if kind is Kind.COUNTERS:
        value = _signed(value)
    if isinstance(value, (list, tuple, range)):
        on_host = torch.tensor(
            value, dtype=torch.float32 if kind is Kind.REALS else torch.int64, device="cpu"
        )
        return [on_host.to(device, non_blocking=True), None]
    return [None, value]


def _signed(counters: Any) -> Any:
    if isinstance(counters, (list, tuple, range)):
        return [_signed(counter) for counter in counters]
    return as_signed(counters)


def _join(operation: Operation, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """From an operator's arguments back to the operation's inputs, and whatever follows them."""
    rest, inputs = iter(arguments), []
    for kind in operation.kinds:
        value = next(rest)
        number = next(rest) if kind in PER_ROW else None
        inputs.append(number if value is None else value)
    return inputs, list(rest)


def _register(operation: Operation) -> None:
    kinds = zip(operation.names, operation.kinds, strict=False)
    parameters = ", ".join(_SCHEMAS[kind].format(name=name) for name, kind in kinds)
    outputs = [output.name for output in operation.outputs]

    def write_into(*arguments: Any) -> None:
        ADAPTER.launch(operation, *_join(operation, arguments), None)

    written = "".join(f", Tensor({name}!)? {name}" for name in outputs)
    torch.library.custom_op(
        f"_surekern::{operation.name}_into",
        write_into,
        mutates_args=[operation.names[position] for position in operation.updated] + outputs,
        schema=f"({parameters}{written}) -> ()",
    )
    if operation.updated:
        return

    def returning(results: Sequence[torch.Tensor | None], first: torch.Tensor) -> Any:
        """An operator cannot return None, so an output that is not wanted is empty."""
        tensors = tuple(first.new_empty(0) if result is None else result for result in results)
        return tensors if len(tensors) > 1 else tensors[0]

    def compute(*arguments: Any) -> Any:
        inputs, _ = _join(operation, arguments)
        return returning(ADAPTER.launch(operation, inputs, [None] * len(outputs), None), inputs[0])

    def describe(*arguments: Any) -> Any:
        inputs, _ = _join(operation, arguments)
        return returning(ADAPTER.complete(operation, inputs, [None] * len(outputs)), inputs[0])

    def keep(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        save(operation, ctx, _join(operation, inputs)[0], output if len(outputs) > 1 else [output])

    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        found = differentiate(operation, context, gradients, _join(operation, context.needs_input_grad)[0])
        of_arguments: list[torch.Tensor | None] = []
        for kind, gradient in zip(operation.kinds, found, strict=True):
            of_arguments += [gradient, None] if kind in PER_ROW else [gradient]
        return tuple(of_arguments)

    returns = f"({', '.join(['Tensor'] * len(outputs))})" if len(outputs) > 1 else "Tensor"
    functional = torch.library.custom_op(
        f"_surekern::{operation.name}", compute, mutates_args=(), schema=f"({parameters}) -> {returns}"
    )
    functional.register_fake(describe)
    functional.register_autograd(backward, setup_context=keep)


for _operation in OPERATIONS:
    _register(_operation)
