"""The residual that stands for none, in the framework of `x`."""

from contextlib import nullcontext

from surekern._frameworks.adapter import adapter_for
from surekern._operation import Arguments, Array, Operation, Output, dtype_name
from surekern._streams import override


def negative_zeros(operation: Operation, arguments: Arguments) -> Array:
    """Of the shape of `x`, and of its type unless `residual_out` is float32."""
    x, total = arguments["x"], arguments["residual_out"]
    is_wide = hasattr(total, "dtype") and dtype_name(total) == "float32"
    if hasattr(x, "new_full") and override.handle is None:  # PyTorch's, in a form that Dynamo traces
        return x.new_full(x.shape, -0.0, dtype=total.dtype if is_wide else None)
    if hasattr(x, "at"):  # JAX's, for which any given output is refused
        return x
    adapter = adapter_for(x)
    with nullcontext() if override.handle is None else adapter.using_stream(x, override.handle):
        zeros = adapter.allocate(
            operation, Output("residual", dtype="float32" if is_wide else None), arguments
        )
        zeros[...] = -0.0
    return zeros
