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
        if gradient_name(name) not in operation.backward.kinds:
            raise operation.no_gradient(f"{name} has none; detach it")


def input_gradients(
    operation: Operation, saved: Mapping[str, Any], of_results: Sequence[Array | None]
) -> dict[str, Array | None]:
    """By the inputs' names. `saved` holds the values of `operation.saved`.

    A flag that only the backward pass has is off, unless it is in `saved` too.
    """
    backward = operation.backward
    assert backward is not None
    values = dict(saved)
    for output, gradient in zip(operation.outputs, of_results, strict=True):
        values[gradient_name(output.name)] = gradient
    arguments = dict.fromkeys(backward.kinds)
    for name, kind in backward.inputs.items():
        arguments[name] = values.get(name, False) if kind is Kind.FLAG else values[name]
    results = run(backward, arguments)
    found = {}
    for output in backward.outputs:
        source = output.same_as if output.same_as and results[output.name] is None else output.name
        found[output.name.removeprefix("grad_")] = results[source]
    return found
