"""From an operation's named inputs to an operator's positional ones, and back. Dynamo traces the first.

An input that may be a number or a tensor is two arguments, of which one is None.

Saved programs hold these positions. So they are: the inputs that a function began with, then the `extras` of
one of its operators, such as outputs, and last the inputs that were added since, which have defaults.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from surekern._frameworks.lists import as_signed, check_item, completed
from surekern._frameworks.torch_tensors import seed_on
from surekern._operation import OPTIONS, PER_ROW, Arguments, Kind, Operation, Placeholder

_SCHEMAS = {
    Kind.ARRAY: "Tensor? {name}",
    Kind.UPDATED_ARRAY: "Tensor({name}!) {name}",
    Kind.INTEGERS: "Tensor? {name}, SymInt? {name}_number",
    Kind.COUNTERS: "Tensor? {name}, SymInt? {name}_number",
    Kind.REALS: "Tensor? {name}, Scalar? {name}_number",
    Kind.INTEGER: "SymInt? {name}",
    Kind.REAL: "Scalar? {name}",
    Kind.FLAG: "bool {name}",
    Kind.TEXT: "str? {name}",
    Kind.STATE: "SymInt {name}",
}
_INTEGER = (int, torch.SymInt), "an integer"
_REAL = (int, float, torch.SymInt, torch.SymFloat), "a number"
_CONSTANTS: dict[Kind, tuple[tuple[type, ...], str]] = {
    Kind.INTEGERS: _INTEGER,
    Kind.COUNTERS: _INTEGER,
    Kind.REALS: _REAL,
    Kind.INTEGER: _INTEGER,
    Kind.REAL: _REAL,
    Kind.FLAG: ((int, torch.SymBool), "True or False"),
    Kind.TEXT: ((str,), "None or a string"),
}
_LISTS = (list, tuple, range)
_NUMPY = (np.ndarray, np.generic)  # Dynamo sees a NumPy scalar as an array
_ARRAYS = (*_NUMPY, torch.Tensor)


def in_order(operation: Operation, extras: Iterable[str] = ()) -> list[str]:
    return [*[name for name in operation.inputs if name not in operation.added], *extras, *operation.added]


def parameters(operation: Operation, extras: Mapping[str, str]) -> str:
    """Their part of a schema. `extras` has the types of those."""
    declarations = []
    for name in in_order(operation, extras):
        if name in extras:
            declarations.append(f"{extras[name]} {name}")
            continue
        declared = _SCHEMAS[operation.kinds[name]].format(name=re.sub(r"\W", "_", name))
        if name in operation.added:
            declared = f"{declared.replace(',', '=None,')}={operation.added[name]!r}"
        declarations.append(declared)
    return ", ".join(declarations)


def as_positional(operation: Operation, arguments: Arguments, extras: Iterable[str] = ()) -> list[Any]:
    positional = []
    for name in in_order(operation, extras):
        value, label = arguments[name], f"{operation.name}: {name}"
        if name not in operation.inputs:
            positional.append(value)
            continue
        kind = operation.inputs[name]
        if isinstance(value, torch.Tensor) and value.requires_grad and not operation.differentiable:
            value = value.detach()
        if kind in PER_ROW:
            value = completed(label, name, value)
            positional += tensor_or_number(label, kind, value, arguments[operation.first].device)
        elif kind in OPTIONS:
            positional.append(_constant(label, kind, value))
        else:
            positional.append(value.number if kind is Kind.STATE else value)
    return positional


def as_named(operation: Operation, positional: Sequence[Any], extras: Iterable[str] = ()) -> Arguments:
    """PyTorch leaves out the last arguments where they have their defaults."""
    rest, arguments = iter(positional), dict.fromkeys(output.name for output in operation.outputs)
    for name in in_order(operation, extras):
        tensor = next(rest, None) if operation.kinds.get(name) in PER_ROW else None
        other = next(rest, operation.added.get(name))
        arguments[name] = other if tensor is None else tensor
    return arguments


def _constant(label: str, kind: Kind, value: Any) -> Any:
    """Checked here, because a schema would convert some of what an eager call refuses."""
    if isinstance(value, _NUMPY):
        value = torch.as_tensor(value).item()
    types, wanted = _CONSTANTS[kind]
    if not isinstance(value, types) and (value is not None or kind is Kind.FLAG):
        raise TypeError(f"{label} is of type {type(value).__name__}, but must be {wanted}")
    return value


def tensor_or_number(label: str, kind: Kind, value: Any, device: torch.device) -> list[Any]:
    """As (tensor, number)."""
    if value is Placeholder.FRESH_SEED:
        return [seed_on(device), None]
    if value is None or isinstance(value, torch.Tensor):
        return [value, None]
    if isinstance(value, _NUMPY) and value.ndim > 0:
        return [torch.as_tensor(value), None]
    if isinstance(value, (*_LISTS, *_NUMPY)) or (kind is Kind.REALS and _changes(value)):
        return [_as_tensor(label, kind, value, device), None]
    return [None, _signed(kind, _constant(label, kind, value))]


def _changes(value: Any) -> bool:
    """Whether this is or holds what `torch.tensor` would refuse, or hold constant."""
    if isinstance(value, _LISTS):
        return any(_changes(item) for item in value)
    return isinstance(value, _ARRAYS) or (isinstance(value, float) and not has_static_value(value))


def _as_tensor(label: str, kind: Kind, value: Any, device: torch.device) -> Any:
    dtype = torch.float32 if kind is Kind.REALS else torch.int64
    if not _changes(value):
        on_host = torch.tensor(_checked(label, kind, value), dtype=dtype, device="cpu")
        return on_host.to(device, non_blocking=True)
    if isinstance(value, _LISTS):
        return torch.stack([_as_tensor(label, kind, item, device) for item in value])
    if isinstance(value, _NUMPY) or (
        isinstance(value, torch.Tensor) and value.ndim and not value.requires_grad
    ):
        value = torch.as_tensor(value)
        check_item(label, kind, 0.0 if value.is_floating_point() else 0)
        return value.to(device, dtype, non_blocking=True)
    check_item(label, kind, value)
    # Arithmetic is the one use of a float for which Dynamo does not compile each value anew.
    return torch.ones((), dtype=dtype, device=device) * value


def _checked(label: str, kind: Kind, value: Any) -> Any:
    if isinstance(value, _LISTS):
        return [_checked(label, kind, item) for item in value]
    if not isinstance(value, (torch.SymInt, torch.SymFloat)):
        check_item(label, kind, value)
    return _signed(kind, value)


def _signed(kind: Kind, value: Any) -> Any:
    return as_signed(value) if kind is Kind.COUNTERS else value
