"""Each operation as `torch.library` operators, for tracing and for tensor subclasses.

`<name>` returns new tensors. `<name>_writing` writes into given ones, by way of `<name>_into_bases`: see
torch_views.py. Dynamo traces `call_operator`.

An operation with a state has only the first, marked as an effect so that no call is dropped, merged or moved.
It is told the shape and type of a given output, and its result is copied there.

Importing this file registers them all. Saved programs hold their names and schemas: see torch_arguments.py.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._library.effects import EffectType
from torch.autograd import forward_ad

from surekern._frameworks.adapter import FROZEN_LIST
from surekern._frameworks.states import BY_NUMBER
from surekern._frameworks.torch_arguments import as_named, as_positional, parameters
from surekern._frameworks.torch_autograd import refuse_in_place
from surekern._frameworks.torch_flops import count_flops, tell_active_counters
from surekern._frameworks.torch_operator_autograd import refuse_forward_mode, register_autograd
from surekern._frameworks.torch_tensors import UNSEEN, autocast, has_tangent, needing_gradient
from surekern._frameworks.torch_views import with_views, write_through_bases
from surekern._frameworks.tracing import check_without_data, describe_results
from surekern._operation import OPERATIONS, Arguments, Operation
from surekern._streams import override

_LIBRARY = torch.library.Library("_surekern", "FRAGMENT")
OWN_STREAM = "sk.stream cannot move a compiled program's work; use torch.cuda.stream around it instead"


@torch.library.custom_op("_surekern::refuse", mutates_args=())
def _refuse(first: torch.Tensor, message: str) -> torch.Tensor:
    raise TypeError(message)


_refuse.register_fake(lambda first, message: first.new_empty(0))
_refuse.register_effect(EffectType.ORDERED)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Where the Dynamo of older PyTorch traces that question, it always answers yes."""
    return torch.compiler.is_exporting()


def call_operator(operation: Operation, arguments: Arguments) -> Arguments:
    arguments = autocast(operation, arguments)
    has_gradient, in_place = (
        bool(needing_gradient(operation, arguments)),
        operation.writes_in_place(arguments),
    )
    # Under vmap, a tensor does not show that it requires a gradient. Nor does an exported program's example.
    may_need_one = torch._C._are_functorch_transforms_active() or is_exporting()
    saves = has_gradient or (torch.is_grad_enabled() and may_need_one)
    given = operation.wanting_saved(arguments) if saves and not in_place else arguments
    names = [output.name for output in operation.outputs]
    if in_place and not operation.has_state:
        given = _completed(operation, arguments)
    try:
        positional = as_positional(operation, given, names if in_place or operation.has_state else ())
    except TypeError as error:
        # Dynamo would replace the error with one of its own.
        _refuse(arguments[operation.first].detach(), error.args[0])
        return _completed(operation, arguments)

    if operation.has_state:
        outs = [arguments[name] for name in names]
        pairs = zip(outs, getattr(torch.ops._surekern, operation.identifier)(*positional), strict=True)
        return operation.only_wanted(
            [new if out is None else out.copy_(new) for out, new in pairs], arguments
        )

    if not in_place:
        results = getattr(torch.ops._surekern, operation.identifier)(*positional)
        return operation.only_wanted(results if len(operation.outputs) > 1 else [results], arguments)

    if has_gradient:
        raise refuse_in_place(operation)
    getattr(torch.ops._surekern, operation.identifier + "_writing")(*positional)
    return given


def _completed(operation: Operation, arguments: Arguments) -> Arguments:
    return {**arguments, **UNSEEN.allocate_missing(operation, arguments)}


def call_operator_eagerly(operation: Operation, arguments: Arguments) -> Arguments:
    tell_active_counters()
    return call_operator(operation, checked_eagerly(operation, arguments))


def checked_eagerly(operation: Operation, arguments: Arguments) -> Arguments:
    """The checks that Dynamo could not trace."""
    numbers = {name: value.item() for name, value in arguments.items() if isinstance(value, np.generic)}
    arguments = autocast(operation, arguments | numbers)
    on_gpu, is_symbolic = arguments[operation.first].is_cuda, False
    for name, value in arguments.items():
        label = f"{operation.name}: {name}"
        if isinstance(value, torch.Tensor):
            refuse_forward_mode(operation, has_tangent(value) or _hides_tangents())
            is_symbolic |= any(isinstance(size, (torch.SymInt, torch.Tensor)) for size in value.shape)
        elif hasattr(value, "__dlpack__"):
            raise TypeError(
                f"{label} is of type {type(value).__name__}, "
                "but under autograd, autocast or tracing every array must be a torch.Tensor"
            )
        elif on_gpu and operation.is_list(name, value) and torch.cuda.is_current_stream_capturing():
            raise ValueError(label + FROZEN_LIST)
        is_symbolic |= isinstance(value, (torch.SymInt, torch.SymFloat))
    if not is_symbolic:
        check_without_data(operation, arguments | describe_results(operation, arguments), on_gpu)
    return arguments


def _check_without_memory(operation: Operation, arguments: Arguments) -> None:
    """One meta tensor is enough for PyTorch to skip the kernel, which would leave real results unwritten."""
    refuse_forward_mode(operation, forward_ad._current_level >= 0)
    home = arguments[operation.first].device
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and (value.device.type == "meta") != (home.type == "meta"):
            raise ValueError(
                f"{operation.name}: {name} is on {value.device}, but {operation.first} is on {home}"
            )


def _hides_tangents() -> bool:
    """Within several `torch.func.jvp`, only the innermost's tangents can be seen."""
    transforms = torch._C._functorch.get_interpreter_stack() or []
    return sum(each.key() == torch._C._functorch.TransformType.Jvp for each in transforms) > 1


def _launch(operation: Operation, arguments: Arguments) -> Arguments:
    """A program that Dynamo does not guard, such as an exported one, learns of `sk.stream` only here."""
    first = arguments[operation.first]
    if override.handle is not None and first.is_cuda:
        current = torch.cuda.current_stream(first.device).cuda_stream
        if max(override.handle, 1) != max(current, 1):  # 0 and 1 both name the default stream
            raise RuntimeError(f"{operation.name}: {OWN_STREAM}")
    return UNSEEN.launch(operation, arguments, None)


def _register_writing(operation: Operation) -> None:
    written, outputs = operation.written, {o.name: f"Tensor({o.name}!)?" for o in operation.outputs}

    def read(positional: Sequence[Any]) -> Arguments:
        others = [*positional[:at], *positional[at + 1 :]]
        return as_named(operation, with_views(others, positional[at]), outputs)

    def write(*positional: Any) -> None:
        _launch(operation, read(positional))

    def describe(*positional: Any) -> None:
        _check_without_memory(operation, as_named(operation, positional, [*outputs, "places"]))

    into_bases = torch.library.custom_op(
        f"_surekern::{operation.identifier}_into_bases",
        write,
        mutates_args=written,
        schema=f"({parameters(operation, outputs | {'places': 'SymInt[]'})}) -> ()",
    )
    into_bases.register_fake(describe)
    count_flops(operation, into_bases._opoverload, read)
    names = [each.name for each in into_bases._opoverload._schema.arguments]
    at = names.index("places")
    positions = [i for i, name in enumerate([*names[:at], *names[at + 1 :]]) if name in written]

    def with_places(arguments: Sequence[Any], places: list[int]) -> None:
        into_bases(*arguments[:at], places, *arguments[at:])

    _LIBRARY.impl(
        _LIBRARY.define(f"{operation.identifier}_writing({parameters(operation, outputs)}) -> ()"),
        lambda *arguments: write_through_bases(with_places, arguments, positions),
        "CompositeImplicitAutograd",
    )


def _register_returning(operation: Operation) -> None:
    names, count = [output.name for output in operation.outputs], len(operation.outputs)
    models = dict.fromkeys(names if operation.has_state else (), "Tensor?")

    def read(positional: Sequence[Any]) -> Arguments:
        arguments = as_named(operation, positional, models)
        return arguments | {
            name: torch.empty_like(arguments[name]) for name in models if arguments[name] is not None
        }

    def returning(values: Arguments) -> Any:
        """An operator cannot return None, so an output that is not wanted is empty."""
        first = values[operation.first]
        tensors = tuple(first.new_empty(0) if values[name] is None else values[name] for name in names)
        return tensors if count > 1 else tensors[0]

    def compute(*positional: Any) -> Any:
        arguments = read(positional)
        if operation.has_state:
            arguments["state"] = BY_NUMBER[arguments["state"]]
        return returning(_launch(operation, arguments))

    def describe(*positional: Any) -> Any:
        arguments = read(positional)
        _check_without_memory(operation, arguments)
        return returning(_completed(operation, arguments))

    returns = f"({', '.join(['Tensor'] * count)})" if count > 1 else "Tensor"
    operator = torch.library.custom_op(
        f"_surekern::{operation.identifier}",
        compute,
        mutates_args=(),
        schema=f"({parameters(operation, models)}) -> {returns}",
    )
    operator.register_fake(describe)
    count_flops(operation, operator._opoverload, read)
    if operation.has_state:
        operator.register_effect(EffectType.ORDERED)
    else:
        register_autograd(_LIBRARY, operation, operator._opoverload)


def register(operation: Operation) -> None:
    if not operation.updated:
        _register_returning(operation)
    if not operation.has_state:
        _register_writing(operation)


for _operation in OPERATIONS:
    register(_operation)
