"""Checking a call and sizing its results from shapes alone, for frameworks that trace."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from surekern import _core
from surekern._frameworks.lists import is_list, list_as_array
from surekern._operation import OPTIONS, Operation, Placeholder, Shape, dtype_name


class Result(NamedTuple):
    shape: Shape
    dtype: str


def describe_results(operation: Operation, inputs: Sequence[Any]) -> list[Result | None]:
    """None for an output that is not wanted."""
    results: list[Result | None] = []
    for output in operation.outputs:
        shape, dtype = operation.shape_of(output, inputs), operation.dtype_of(output, inputs)
        result = Result(tuple(inputs[0].shape) if shape is None else shape, dtype or dtype_name(inputs[0]))
        results.append(result if operation.wants(output, inputs) else None)
    return results


def check_without_data(operation: Operation, inputs: Sequence[Any], outs: Sequence[Any], on_gpu: bool) -> int:
    """Raise what the call would for wrong types, shapes, numbers and lists. Return its bytes of scratch."""
    arguments, options = [], [position for position, kind in enumerate(operation.kinds) if kind in OPTIONS]
    for position, value in enumerate((*inputs, *outs)):
        if value is Placeholder.FRESH_SEED:
            value = 0
        elif isinstance(value, np.generic):
            value = value.item()
        elif is_list(operation, position, value):
            value = _core.Frozen(list_as_array(operation, position, value), "")
        elif hasattr(value, "shape") and hasattr(value, "dtype") and position not in options:
            value = _core.Spec(list(value.shape), dtype_name(value), on_gpu)
        arguments.append(value)
    return operation.kernel(None, None, *arguments)
