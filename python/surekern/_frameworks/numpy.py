"""NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from surekern import _core
from surekern._frameworks.adapter import Adapter
from surekern._operation import Array, Operation, Output

_BUILT_IN_KINDS = "fiub"


class NumPyAdapter(Adapter):
    array_types: tuple[type, ...] = (np.ndarray,)
    library: Any = np

    def allocate(self, operation: Operation, output: Output, inputs: Sequence[Any]) -> Array:
        first = inputs[0]
        shape, dtype = operation.shape_of(output, inputs), operation.dtype_of(output, inputs)
        # An unknown name is bfloat16 like the first input, or belongs to a call that will be refused.
        native = getattr(np, dtype, first.dtype) if dtype else first.dtype
        if output.keeps_memory_order:
            return self.library.empty_like(first, dtype=native)
        return self.library.empty(first.shape if shape is None else shape, dtype=native)

    def export(self, array: Array, label: str, writes: bool) -> Any:
        # NumPy does not export the types of ml_dtypes, which have the kind of raw bytes.
        if array.dtype.kind not in _BUILT_IN_KINDS and array.dtype.name == "bfloat16":
            return _core.Reinterpreted(array.view(np.uint16), "bfloat16")
        return array

    def fresh_seed(self, first: Array) -> int | Array:
        return int(np.random.randint(2**64, dtype=np.uint64))


ADAPTER = NumPyAdapter()
