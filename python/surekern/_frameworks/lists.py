"""Lengths and settings that come as Python lists."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surekern._operation import Kind, Operation


def list_as_array(operation: Operation, name: str, values: Sequence[Any] | float) -> NDArray[Any]:
    return host_array(f"{operation.name}: {name}", operation.kinds[name], values)


def host_array(label: str, kind: Kind, values: Any) -> NDArray[Any]:
    """A number or a list, nested or not, as a contiguous float32 or int64 array. `label` begins an error."""
    _check_rows(label, kind, values)
    items = np.array(values, dtype=object)
    for item in items.flat:
        check_item(label, kind, item)
    try:
        if kind is Kind.REALS:
            with np.errstate(over="ignore"):  # an infinity is refused later, with the setting's range
                return items.astype(np.float32)
        flat = [as_signed(int(item)) if kind is Kind.COUNTERS else int(item) for item in items.flat]
        return np.array(flat, dtype=np.int64).reshape(items.shape)
    except OverflowError:
        raise ValueError(f"{label} holds a value that does not fit in 64 bits") from None


def _check_rows(label: str, kind: Kind, values: Any) -> None:
    """Refuses the arrays in a list that NumPy would misread, or fail on."""
    for row in values if isinstance(values, (list, tuple)) else ():
        if isinstance(row, (list, tuple)):
            _check_rows(label, kind, row)
        elif type(row) not in (int, float) and (hasattr(row, "mask") or getattr(row, "requires_grad", False)):
            check_item(label, kind, row)


def check_item(label: str, kind: Kind, item: Any) -> None:
    if not isinstance(item, numbers.Real if kind is Kind.REALS else (numbers.Integral, np.bool_)):
        noun = "numbers" if kind is Kind.REALS else "integers"
        raise TypeError(f"{label} holds a value of type {type(item).__name__}, but must hold {noun}")


def as_signed(counter: int) -> int:
    """The int64 with the same bits as a uint64."""
    return counter - 2**64 if 2**63 <= counter < 2**64 else counter
