"""The guards that Dynamo leaves out when a compiled program writes to one of several views that it is given.

If such inputs may overlap, as the keys and values of one cache do, PyTorch compiles for their common base,
and takes their offsets in it for constants without guarding them. Another layer's views would then run as
the first layer's.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TensorProperty, TensorPropertySource
from torch._guards import StorageOverlap
from torch.fx.experimental.symbolic_shapes import guard_int, has_free_symbols, is_concrete_int
from torch.multiprocessing.reductions import StorageWeakRef


def guard_views_beside(written: Any) -> None:
    """Does nothing unless Dynamo traces it."""
    if isinstance(written, torch.Tensor):
        comptime(_once_the_graph_is_whole)


def _once_the_graph_is_whole(context: Any) -> None:
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    output.add_graph_finalizer(partial(_guard, output, _storage(context.get_local("written").as_fake())))


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _guard(output: Any, storage: StorageWeakRef, program: torch.fx.GraphModule) -> None:
    inputs = [each for each in output.graphargs if each.is_tensor and _storage(each.fake_tensor) == storage]
    views = [each.fake_tensor for each in inputs]
    with output.shape_env.suppress_guards():
        overlapping = compute_overlapping_tensors(views, symbolic=has_free_symbols(views))
    if len(overlapping) < 2:
        return
    sources = [each.source for each in inputs]
    apart = [source for number, source in enumerate(sources) if number not in overlapping]
    overlap = StorageOverlap([sources[number] for number in overlapping], apart)
    output.tracing_context.guards_context.aotautograd_guards.append(overlap)

    _hold_long_products(views)
    constants = []
    for source, view in zip(sources, views, strict=True):
        for place, number in _layout(source, view):
            if is_concrete_int(number):
                install_guard(place.make_guard(GuardBuilder.EQUALS_MATCH))
                constants.append(int(number))
    # PyTorch's cache on disk goes by the program's text, and ignores offsets too.
    with program.graph.inserting_before(program.graph.output_node()):
        program.graph.call_function(operator.add, (tuple(constants), ()))
    program.recompile()


def _hold_long_products(views: Sequence[Any]) -> None:
    """PyTorch fails to rebuild a symbolic stride of over two factors, so those sizes become constants."""
    strides = [number.node.expr for view in views for number in view.stride() if not is_concrete_int(number)]
    symbols = {symbol for stride in strides if len(stride.args) > 2 for symbol in stride.free_symbols}
    for size in (size for view in views for size in view.shape):
        if not is_concrete_int(size) and size.node.expr in symbols:
            guard_int(size)


def _layout(source: Any, view: torch.Tensor) -> Sequence[tuple[Any, Any]]:
    """The numbers that place a view in its base, each with its source."""
    numbers = [(TensorPropertySource(source, TensorProperty.STORAGE_OFFSET), view.storage_offset())]
    if view._base is not None:
        base = AttrSource(source, "_base")
        sizes = enumerate(view._base.shape)
        numbers += [(TensorPropertySource(base, TensorProperty.SIZE, axis), size) for axis, size in sizes]
    return numbers
