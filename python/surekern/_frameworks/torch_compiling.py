"""The call that Dynamo traces."""

import torch

from surekern._frameworks.torch import ADAPTER
from surekern._frameworks.torch_guards import guard_views_beside
from surekern._frameworks.torch_operators import OWN_STREAM, call_operator, is_exporting
from surekern._frameworks.torch_tensors import check_all_dense, has_dtensors
from surekern._operation import Arguments, Operation
from surekern._streams import override

if torch.distributed.is_available():
    # Dynamo guards on whether it is imported, so a later import would make every program compile again.
    import torch.distributed.tensor

_run_eagerly = torch.compiler.disable(ADAPTER.run, reason=OWN_STREAM)


def call_while_compiling(operation: Operation, arguments: Arguments) -> Arguments:
    check_all_dense(operation, arguments)
    if operation.has_state and is_exporting():
        raise operation.untraceable()  # the program would name a sampler of this process
    if arguments[operation.first].is_cuda and override.handle is not None:
        return dict(_run_eagerly(operation, arguments))
    if has_dtensors(arguments.values()):
        from surekern._frameworks.torch_sharding import call_on_shards

        return call_on_shards(operation, arguments)
    for name in operation.written:
        guard_views_beside(arguments[name])
    return call_operator(operation, arguments)
