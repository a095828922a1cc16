"""NumPy arrays."""

import importlib
from typing import Any

import numpy as np

from surekern import _core
from surekern._frameworks.adapter import Adapter
from surekern._operation import Arguments, Array, Operation, Output

_EXTENSION_TYPES = ("bfloat16", "float8_e4m3fn")


def _native_type(operation: Operation, name: str, first: Array) -> Any:
    if name not in _EXTENSION_TYPES:
        return getattr(np, name, first.dtype)  # an unknown name belongs to a call that will be refused
    try:
        return getattr(importlib.import_module("ml_dtypes"), name)
    except ModuleNotFoundError:
        raise TypeError(
            f"{operation.name}: the result is {name}, which needs the package ml_dtypes"
        ) from None


def check_readable(array: Array, label: str) -> None:
    """DLPack carries neither a mask nor a byte order. `label` begins an error."""
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{label} is a masked array, whose mask would be ignored; pass its filled() values")
    if not array.dtype.isnative:
        raise TypeError(
            f"{label} cannot be passed through DLPack, because it has its bytes in the other order; "
            "convert it with byteswap().view(dtype.newbyteorder())"
        )


class NumPyAdapter(Adapter):
    array_types: tuple[type, ...] = (np.ndarray,)
    library: Any = np

    def allocate(self, operation: Operation, output: Output, arguments: Arguments) -> Array:
        first = arguments[operation.first]
        shape, dtype = operation.shape_of(output, arguments), operation.dtype_of(output, arguments)
        native = _native_type(operation, dtype, first) if dtype else first.dtype
        if output.keeps_memory_order:
            return self.library.empty_like(first, dtype=native)
        return self.library.empty(first.shape if shape is None else shape, dtype=native)

    def export(self, array: Array, label: str, writes: bool) -> Any:
        check_readable(array, label)
        # NumPy does not export the types of ml_dtypes.
        if array.dtype.isbuiltin != 1 and array.dtype.name in _EXTENSION_TYPES:
            return _core.Reinterpreted(array.view(f"u{array.itemsize}"), array.dtype.name)
        return array

    def fresh_seed(self, first: Array) -> int | Array:
        return int(np.random.randint(2**64, dtype=np.uint64))


ADAPTER = NumPyAdapter()
