"""Runs an operation in the framework of its first input. An adapter is imported on first use."""

import sys

from surekern._frameworks.adapter import adapter_for
from surekern._operation import Arguments, Operation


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
    if operation.shortcut.run(operation, arguments):
        return arguments
    return adapter_for(arguments[operation.first]).run(operation, arguments)
