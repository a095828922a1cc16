"""Each operation as `torch.library` operators, for tracing and for tensor subclasses.

`<name>` returns new tensors. `<name>_writing` writes into given ones, by way of `<name>_into_bases`: see
torch_views.py. Dynamo traces `call_while_compiling`.

An operation with a state has only the first, marked as an effect so that no call is dropped, merged or moved.
It is told the shape and type of a given output, and its result is copied there.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._library.effects import EffectType
from torch.autograd import forward_ad

from surekern._frameworks.adapter import FROZEN_LIST
from surekern._frameworks.lists import is_list
from surekern._frameworks.states import BY_NUMBER
from surekern._frameworks.torch import ADAPTER, autocast, has_tangent, needs_gradient
from surekern._frameworks.torch_arguments import as_arguments, as_inputs, parameters
from surekern._frameworks.torch_autograd import differentiate, refuse_in_place, save
from surekern._frameworks.torch_guards import guard_views_beside
from surekern._frameworks.torch_views import with_views, write_through_bases
from surekern._frameworks.tracing import check_without_data, describe_results
from surekern._operation import OPERATIONS, PER_ROW, Kind, Operation
from surekern._streams import override

_LIBRARY = torch.library.Library("_surekern", "FRAGMENT")
_OWN_STREAM = "sk.stream cannot move a compiled program's work; use torch.cuda.stream around it instead"
_run_eagerly = torch.compiler.disable(ADAPTER.run, reason=_OWN_STREAM)


@torch.library.custom_op("_surekern::refuse", mutates_args=())
def _refuse(first: torch.Tensor, message: str) -> torch.Tensor:
    raise TypeError(message)


_refuse.register_fake(lambda first, message: first.new_empty(0))
_refuse.register_effect(EffectType.ORDERED)


def call_while_compiling(operation: Operation, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
    if inputs[0].is_cuda and override.handle is not None:
        return list(_run_eagerly(operation, inputs, outs))
    for written in (*outs, *[inputs[position] for position in operation.updated]):
        guard_views_beside(written)
    return call_operator(operation, inputs, outs)


def call_operator(operation: Operation, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
    inputs = autocast(operation, inputs)
    has_gradient = needs_gradient(operation, (*inputs, *outs))
    # Under vmap, a tensor does not show that it requires a gradient.
    saves = has_gradient or (torch.is_grad_enabled() and torch._C._are_functorch_transforms_active())
    given = operation.wanting_saved(inputs) if saves and all(out is None for out in outs) else inputs
    try:
        arguments = as_arguments(operation, given)
    except TypeError as error:
        # Dynamo would replace the error with one of its own.
        _refuse(inputs[0].detach(), error.args[0])
        return ADAPTER.complete(operation, inputs, outs) + [
            inputs[position] for position in operation.updated
        ]

    if operation.has_state:
        results = getattr(torch.ops._surekern, operation.identifier)(*arguments, *outs)
        pairs = zip(outs, results, strict=True)
        return operation.only_wanted([new if out is None else out.copy_(new) for out, new in pairs], inputs)

    if not operation.updated and all(out is None for out in outs):
        results = getattr(torch.ops._surekern, operation.identifier)(*arguments)
        return operation.only_wanted(results if len(outs) > 1 else [results], inputs)

    if has_gradient:
        raise refuse_in_place(operation)
    results = ADAPTER.complete(operation, inputs, outs)
    getattr(torch.ops._surekern, operation.identifier + "_writing")(*arguments, *results)
    return results + [inputs[position] for position in operation.updated]


def call_operator_eagerly(operation: Operation, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
    """`call_operator`, after the checks that Dynamo could not trace."""
    inputs = autocast(operation, [v.item() if isinstance(v, np.generic) else v for v in inputs])
    on_gpu, is_symbolic = inputs[0].is_cuda, False
    for position, value in enumerate((*inputs, *outs)):
        label = f"{operation.name}: {operation.names[position]}"
        if isinstance(value, torch.Tensor):
            _refuse_forward_mode(operation, has_tangent(value) or _hides_tangents())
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


def _refuse_forward_mode(operation: Operation, is_needed: bool) -> None:
    """An operator would drop the tangents."""
    if is_needed and operation.differentiable:
        raise operation.no_gradient("surekern has no forward mode")


def _check_while_compiling(operation: Operation) -> None:
    _refuse_forward_mode(operation, forward_ad._current_level >= 0)


def _hides_tangents() -> bool:
    """Within several `torch.func.jvp`, only the innermost's tangents can be seen."""
    transforms = torch._C._functorch.get_interpreter_stack() or []
    return sum(each.key() == torch._C._functorch.TransformType.Jvp for each in transforms) > 1


def _launch(operation: Operation, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
    """A program that Dynamo does not guard, such as an exported one, learns of `sk.stream` only here."""
    if override.handle is not None and inputs[0].is_cuda:
        current = torch.cuda.current_stream(inputs[0].device).cuda_stream
        if max(override.handle, 1) != max(current, 1):  # 0 and 1 both name the default stream
            raise RuntimeError(f"{operation.name}: {_OWN_STREAM}")
    return ADAPTER.launch(operation, inputs, outs, None)


def _register_writing(operation: Operation) -> None:
    outputs = [output.name for output in operation.outputs]
    written = [operation.names[position] for position in operation.updated] + outputs
    schema = parameters(operation) + "".join(f", Tensor({name}!)? {name}" for name in outputs)

    def write(*arguments: Any) -> None:
        _launch(operation, *as_inputs(operation, with_views(arguments[:-1], arguments[-1])))

    into_bases = torch.library.custom_op(
        f"_surekern::{operation.identifier}_into_bases",
        write,
        mutates_args=written,
        schema=f"({schema}, SymInt[] places) -> ()",
    )
    into_bases.register_fake(lambda *arguments: _check_while_compiling(operation))
    positions = [i for i, each in enumerate(into_bases._opoverload._schema.arguments) if each.name in written]
    _LIBRARY.impl(
        _LIBRARY.define(f"{operation.identifier}_writing({schema}) -> ()"),
        lambda *arguments: write_through_bases(into_bases, arguments, positions),
        "CompositeImplicitAutograd",
    )


def _register_returning(operation: Operation) -> None:
    count = len(operation.outputs)

    def read(arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        inputs, models = as_inputs(operation, arguments)
        return inputs, [
            None if model is None else torch.empty_like(model) for model in models or [None] * count
        ]

    def returning(results: Sequence[torch.Tensor | None], first: torch.Tensor) -> Any:
        """An operator cannot return None, so an output that is not wanted is empty."""
        tensors = tuple(first.new_empty(0) if result is None else result for result in results)
        return tensors if count > 1 else tensors[0]

    def compute(*arguments: Any) -> Any:
        inputs, outs = read(arguments)
        pairs = zip(operation.kinds, inputs, strict=True)
        inputs = [BY_NUMBER[value] if kind is Kind.STATE else value for kind, value in pairs]
        return returning(_launch(operation, inputs, outs), inputs[0])

    def describe(*arguments: Any) -> Any:
        _check_while_compiling(operation)
        inputs, outs = read(arguments)
        return returning(ADAPTER.complete(operation, inputs, outs), inputs[0])

    def keep(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        save(operation, ctx, as_inputs(operation, inputs)[0], output if count > 1 else [output])

    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        found = differentiate(
            operation, context, gradients, as_inputs(operation, context.needs_input_grad)[0]
        )
        of_arguments: list[torch.Tensor | None] = []
        for kind, gradient in zip(operation.kinds, found, strict=True):
            of_arguments += [gradient, None] if kind in PER_ROW else [gradient]
        return tuple(of_arguments)

    models = "".join(f", Tensor? {output.name}" for output in operation.outputs if operation.has_state)
    returns = f"({', '.join(['Tensor'] * count)})" if count > 1 else "Tensor"
    operator = torch.library.custom_op(
        f"_surekern::{operation.identifier}",
        compute,
        mutates_args=(),
        schema=f"({parameters(operation)}{models}) -> {returns}",
    )
    operator.register_fake(describe)
    operator.register_autograd(backward, setup_context=keep)
    if operation.has_state:
        operator.register_effect(EffectType.ORDERED)


for _operation in OPERATIONS:
    if not _operation.updated:
        _register_returning(_operation)
    if not _operation.has_state:
        _register_writing(_operation)
