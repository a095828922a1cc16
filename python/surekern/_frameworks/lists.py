"""Lengths and settings that come as Python lists."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surekern._operation import Kind, Operation

_LISTS = (list, tuple, range)
DEFAULTS: dict[str, float] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "step": 0,
    "top_p_decay": 1.0,
    "top_p_min": 1e-6,
    "top_p_reset_id": -1,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "prompt_lens": 0,
}
"""What None stands for in a list of settings."""


def list_as_array(operation: Operation, name: str, values: Sequence[Any] | float) -> NDArray[Any]:
    label = f"{operation.name}: {name}"
    return host_array(label, operation.kinds[name], completed(label, name, values))


def completed(label: str, name: str, value: Any) -> Any:
    """A list with the default of the setting `name` for each None. It refuses a ragged one.

    Any other value is returned as it is. Dynamo traces this.
    """
    if not isinstance(value, _LISTS) or all(type(item) in (int, float) for item in value):
        return value
    rows = [DEFAULTS.get(name) if row is None else completed(label, name, row) for row in value]
    first = _shape(rows[0])
    for number, row in enumerate(rows):
        if _shape(row) != first:
            raise TypeError(
                f"{label} is ragged: its row {number} differs in length from its first; pad the rows"
            )
    return rows


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, (int, float)):  # Dynamo cannot look for a changing number's attributes
        return ()
    if not isinstance(value, _LISTS):
        return tuple(getattr(value, "shape", ()))
    return (len(value), *_shape(value[0])) if len(value) else (0,)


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
