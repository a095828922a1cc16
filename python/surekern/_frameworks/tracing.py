"""Checking a call and sizing its results from shapes alone, for frameworks that trace."""

from typing import NamedTuple

import numpy as np

from surekern import _core
from surekern._frameworks.lists import list_as_array
from surekern._operation import OPTIONS, Arguments, Operation, Placeholder, Shape, dtype_name


class Result(NamedTuple):
    shape: Shape
    dtype: str


def describe_results(operation: Operation, arguments: Arguments) -> dict[str, Result]:
    """Of the wanted outputs that the caller did not give."""
    first, results = arguments[operation.first], {}
    for output in operation.outputs:
        shape, dtype = operation.shape_of(output, arguments), operation.dtype_of(output, arguments)
        if arguments[output.name] is None and operation.wants(output, arguments):
            results[output.name] = Result(
                tuple(first.shape) if shape is None else shape, dtype or dtype_name(first)
            )
    return results


def check_without_data(operation: Operation, arguments: Arguments, on_gpu: bool) -> int:
    """Raise what the call would for wrong types, shapes, numbers and lists. Return its bytes of scratch."""
    described = {}
    for name, value in arguments.items():
        if value is Placeholder.FRESH_SEED:
            value = 0
        elif isinstance(value, np.generic):
            value = value.item()
        elif operation.is_list(name, value):
            value = _core.Frozen(list_as_array(operation, name, value), "")
        elif hasattr(value, "shape") and hasattr(value, "dtype") and operation.kinds[name] not in OPTIONS:
            value = _core.Spec(list(value.shape), dtype_name(value), on_gpu)
        described[name] = value
    return operation.function.run(None, None, described)
