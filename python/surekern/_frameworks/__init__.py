"""Runs an operation in the framework of its first input. An adapter is imported on first use."""

import sys
from types import SimpleNamespace
from typing import Any

from surekern._frameworks.adapter import adapter_for
from surekern._operation import Arguments, Operation

# PyTorch's adapter puts PyTorch's own here. To look that up in each call would take several times as long.
profiler: Any = SimpleNamespace(_is_profiler_enabled=False)


def run(operation: Operation, arguments: Arguments) -> Arguments:
    """Return each output (None if it is not wanted) and each updated input. `arguments` may be changed."""
    compiler = sys.modules.get("torch.compiler")
    if (
        compiler is not None
        and compiler.is_dynamo_compiling()
        and isinstance(arguments[operation.first], sys.modules["torch"].Tensor)
    ):
        # Dynamo runs an import instead of tracing it, so this registers the operators even on first use.
        from surekern._frameworks.torch_compiling import call_while_compiling

        return call_while_compiling(operation, arguments)
    try:
        if not profiler._is_profiler_enabled and operation.shortcut.run(operation, arguments):
            return arguments
    except (TypeError, RuntimeError):
        # Meta, nested and sparse tensors have the plain type, and to ask each tensor would slow every call.
        if not adapter_for(arguments[operation.first]).has_unusual_arrays(arguments):
            raise
    return adapter_for(arguments[operation.first]).run(operation, arguments)
