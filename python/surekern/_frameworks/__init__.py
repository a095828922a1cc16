"""Runs an operation in the framework of its first input. An adapter is imported on first use."""

import sys
from typing import Any

from surekern._frameworks.adapter import adapter_for
from surekern._operation import Operation


def run(operation: Operation, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> list[Any]:
    """Return the outputs (None for one that is not wanted), then the updated inputs.

    `outs` has an array to write, or None, for each output.
    """
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling() and isinstance(inputs[0], torch.Tensor):
        # Dynamo runs an import instead of tracing it, so this registers the operators even on first use.
        from surekern._frameworks.torch_operators import call_while_compiling

        return call_while_compiling(operation, inputs, outs)
    quick: Any = operation.shortcut.run(operation, inputs, outs)
    return quick or adapter_for(inputs[0]).run(operation, inputs, outs)
