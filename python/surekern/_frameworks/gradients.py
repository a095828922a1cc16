"""A backward pass, called from an operation's description of it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from surekern._frameworks import run
from surekern._operation import Array, Kind, Operation, gradient_name


def check_gradients_exist(operation: Operation, refusal: str | None, needed: Collection[str]) -> None:
    """Of the inputs that are `needed`. `refusal` is from `operation.why_no_gradient`."""
    if operation.backward is None or refusal:
        raise operation.no_gradient(refusal)
    for name in needed:
        if gradient_name(name) not in operation.backward.position:
            raise operation.no_gradient(f"{name} has none; detach it")


def input_gradients(
    operation: Operation, saved: Mapping[str, Any], of_results: Sequence[Array | None]
) -> dict[str, Array | None]:
    """By the inputs' names. `saved` holds the values of `operation.saved_names()`.

    A flag that only the backward pass has is off, unless it is in `saved` too.
    """
    backward = operation.backward
    assert backward is not None
    values = dict(saved)
    for output, gradient in zip(operation.outputs, of_results, strict=True):
        values[gradient_name(output.name)] = gradient
    kinds = zip(backward.names, backward.kinds, strict=False)
    inputs = tuple(values.get(name, False) if kind is Kind.FLAG else values[name] for name, kind in kinds)
    results = run(backward, inputs, (None,) * len(backward.outputs))
    found: dict[str, Array | None] = {}
    for output, result in zip(backward.outputs, results, strict=True):
        found[output.name] = found[output.same_as] if result is None and output.same_as else result
    return {name: found[gradient_name(name)] for name in operation.names if gradient_name(name) in found}
