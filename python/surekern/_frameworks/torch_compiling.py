"""The call that Dynamo traces."""

import torch

from surekern._frameworks.torch import ADAPTER
from surekern._frameworks.torch_guards import guard_views_beside
from surekern._frameworks.torch_operators import OWN_STREAM, call_operator
from surekern._operation import Arguments, Operation
from surekern._streams import override

_run_eagerly = torch.compiler.disable(ADAPTER.run, reason=OWN_STREAM)


def call_while_compiling(operation: Operation, arguments: Arguments) -> Arguments:
    if arguments[operation.first].is_cuda and override.handle is not None:
        return dict(_run_eagerly(operation, arguments))
    for name in operation.written:
        guard_views_beside(arguments[name])
    return call_operator(operation, arguments)
