"""Writing into views from a compiled program.

PyTorch turns a write into a new value of the view's base, which Inductor then tries to compute in place. For
a custom operator it loses or miscounts offsets on the way, and copies a base that shares its storage with
another. So our operators never write a view. They write a copy of its base, which Inductor leaves out where
the old value is not needed, and are told the view's place in it as numbers.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_base
from torch._inductor.fx_passes import reinplace
from torch._subclasses.functional_tensor import FunctionalTensor


def _with_strides_of(base: torch.Tensor) -> torch.Tensor:
    return base.new_empty_strided(base.shape, base.stride())


@torch.library.custom_op("_surekern::copy_to_write", mutates_args=())
def _copy_to_write(base: torch.Tensor) -> torch.Tensor:
    return _with_strides_of(base).copy_(base)


_copy_to_write.register_fake(_with_strides_of)
reinplace.inplaceable_ops[_copy_to_write._opoverload] = reinplace.InplaceableOp(
    torch.ops.aten.alias.default, 0
)


def _place_as_sizes(view: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """A view's offset, sizes and strides as the sizes of an empty tensor, which no compiled program computes.

    Inductor knows every size, but takes a symbolic offset for 0. Each is 2 more, as 0 and 1 would be special.
    """
    place = view.storage_offset() - base.storage_offset(), *view.shape, *view.stride()
    return view.new_empty_strided([0, *(number + 2 for number in place)], [0] * (1 + len(place)))


_place_operator = torch.library.custom_op("_surekern::place_as_sizes", _place_as_sizes, mutates_args=())
_place_operator.register_fake(_place_as_sizes)


def write_through_bases(
    operator: Callable[..., Any], arguments: Sequence[Any], written: Collection[int]
) -> None:
    """Calls `operator(arguments, places)`, which gets its arguments back from `with_views`.

    `written` holds positions among the arguments.
    """
    bases: list[Any] = [
        _base_of(value) if isinstance(value, FunctionalTensor) else None for value in arguments
    ]
    changed = {id(base): base for position in written if (base := bases[position]) is not None}
    places: list[int] = []
    for position, (value, base) in enumerate(zip(arguments, bases, strict=True)):
        # What is only read moves too, or the old value would be needed.
        if id(base) in changed and value is not base:
            _, *sizes = _place_operator(value.detach(), base.detach()).shape
            places += [position, value.ndim, *(size - 2 for size in sizes)]
    copies = {key: _copy_to_write(base.detach()) for key, base in changed.items()}
    operator([copies.get(id(base), value) for value, base in zip(arguments, bases, strict=True)], places)
    for key, base in changed.items():
        base.copy_(copies[key])


def with_views(arguments: Sequence[Any], places: Sequence[int]) -> list[Any]:
    arguments = list(arguments)
    while places:
        position, rank, offset, *rest = places
        shape, strides, places = rest[:rank], rest[rank : 2 * rank], rest[2 * rank :]
        base = arguments[position]
        arguments[position] = base.as_strided(shape, strides, base.storage_offset() + offset)
    return arguments


def _base_of(tensor: torch.Tensor) -> Any:
    base = get_base(tensor)
    return tensor if base is None or base.dtype != tensor.dtype else base
