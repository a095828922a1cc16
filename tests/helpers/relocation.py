"""Moves every array that reaches a kernel, forward or backward, scratch included, to an awkward place.

A placement is a function from (tensor, alignment in bytes, its number in the call) to (memory as bytes, the
first byte of the array in it, strides).
"""

import itertools
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from helpers.arrays import bits_of
from helpers.dlpack_descriptors import describe, int64s
from helpers.guard_pages import between_unmapped_pages
from surekern._frameworks.torch_tensors import UNSEEN
from surekern._operation import OPERATIONS

_MARGIN = 256
_MOST_BYTES_WATCHED = 2**30


def _strides(tensor, order, gap=lambda: 0, innermost=1):
    """`order` lists the axes from the outermost. One that is broadcast stays so."""
    strides, stride = [0] * tensor.ndim, innermost
    for axis in reversed(order):
        if tensor.stride(axis) or tensor.shape[axis] <= 1:
            strides[axis] = stride
            stride = stride * tensor.shape[axis] + gap()
    return strides


def _own_order(tensor):
    return sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))


def _bytes_spanned(tensor, strides):
    reach = sum((size - 1) * abs(stride) for size, stride in zip(tensor.shape, strides, strict=True))
    return (reach + 1) * tensor.element_size() if tensor.numel() else 0


def scattered(random):
    """Any order of axes, gaps, directions and address. Half the calls move few arrays, to keep fast paths."""
    chance = random.choice([0.1, 0.6])

    def sometimes(*options, otherwise):
        return random.choice(options) if random.random() < chance else otherwise

    def placement(tensor, alignment, number):
        order = _own_order(tensor)
        if number is None:
            strides = [1]
        else:
            order = sometimes(random.sample(order, len(order)), otherwise=order)
            gap = partial(sometimes, 1, 3, 8, 64, otherwise=0)
            strides = _strides(tensor, order, gap, sometimes(1, 2, otherwise=1))
            strides = [stride * sometimes(1, -1, otherwise=1) for stride in strides]
            for axis in range(tensor.ndim):
                if tensor.shape[axis] == 1:  # its stride means nothing
                    strides[axis] = sometimes(0, 7, 2**63 - 1, -(2**63), otherwise=strides[axis])
        start = _MARGIN + alignment * sometimes(1, 2, 3, 4, otherwise=0)
        memory = tensor.new_empty(start + _bytes_spanned(tensor, strides) + _MARGIN, dtype=torch.uint8)
        return memory, start, strides

    return placement


def beside_unmapped_page(at_end):
    numbers = itertools.count()

    def placement(tensor, alignment, number):
        strides = _strides(tensor, _own_order(tensor))
        size = -(-_bytes_spanned(tensor, strides) // alignment) * alignment
        memory = between_unmapped_pages(size, tensor.device, next(numbers) % 32)
        return (
            (memory[-size - _MARGIN :], min(_MARGIN, len(memory) - size), strides)
            if at_end
            else (memory[: size + _MARGIN], 0, strides)
        )

    return placement


_LANE = 2**18
_LANES = 25
VAST_BYTES = 21 * 2**30


def past_32_bits(memory, axis):
    """Stretches one axis of each array over more than 2^32 elements. The arrays interleave in `memory`."""

    def placement(tensor, alignment, number):
        long_axes = [each for each in range(tensor.ndim) if tensor.shape[each] > 1 and tensor.stride(each)]
        if number is None or not long_axes or tensor.element_size() > 4:
            strides = _strides(tensor, _own_order(tensor))
            return tensor.new_empty(_bytes_spanned(tensor, strides), dtype=torch.uint8), 0, strides
        stretched = long_axes[axis % len(long_axes)]
        strides = _strides(tensor, [each for each in _own_order(tensor) if each != stretched])
        assert number < _LANES
        assert _bytes_spanned(tensor, strides) <= _LANE
        pitch = _LANES * _LANE // tensor.element_size()
        strides[stretched] = (2**32 // (tensor.shape[stretched] - 1) // pitch + 1) * pitch
        return memory, number * _LANE, strides

    return placement


class _Moved:
    """A tensor's copy in its new place, with poison all round."""

    def __init__(self, tensor, poison, memory, start, strides):
        self.poison, self.memory = poison, memory if len(memory) < _MOST_BYTES_WATCHED else memory[:0]
        self.memory.fill_(poison)
        strides_used = [stride * (size > 1) for size, stride in zip(tensor.shape, strides, strict=True)]
        shape = [
            size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides_used, strict=True)
        ]
        self.backwards = [axis for axis, stride in enumerate(strides_used) if stride < 0]
        self.original = bits_of(tensor.data)[tuple(map(slice, shape))]
        elements = memory[start : start + _bytes_spanned(tensor, strides)].view(self.original.dtype)
        self.view = elements.as_strided(shape, [abs(stride) for stride in strides_used])
        self.view.copy_(self.original.flip(self.backwards))
        first = sum((1 - shape[axis]) * strides[axis] for axis in self.backwards) if tensor.numel() else 0
        self.descriptor = describe(
            tensor,
            data=memory.data_ptr(),
            byte_offset=start + first * tensor.element_size(),
            strides=int64s(strides),
        )

    def leave(self, may_change):
        contents = self.view.flip(self.backwards)
        if may_change:
            self.original.copy_(contents)
        else:
            assert torch.equal(contents, self.original), "an input was written"
        self.view.copy_(self.memory.new_full((8,), self.poison).view(self.view.dtype)[0])
        assert (self.memory == self.poison).all(), "memory beside an array was written"


def _call_in(placement, poison, operation, function, stream, _, arguments):
    copies, scratch = {}, []
    for value in arguments.values():
        if torch.is_tensor(value) and id(value) not in copies:
            copies[id(value)] = _Moved(value, poison, *placement(value, value.element_size(), len(copies)))
    written = {id(arguments[name]) for name in operation.written}

    def allocate(_, size):
        tensor = arguments[operation.first].new_full((size,), poison, dtype=torch.uint8)
        scratch.append(_Moved(tensor, poison, *placement(tensor, 16, None)))
        return scratch[-1].descriptor

    moved = {name: copies[id(v)].descriptor if torch.is_tensor(v) else v for name, v in arguments.items()}
    try:
        function.run(stream, allocate, moved)
    except ValueError:
        written.clear()
        raise
    finally:
        for key, copy in copies.items():
            copy.leave(may_change=key in written)
        for copy in scratch:
            copy.leave(may_change=True)


@contextmanager
def without_shortcut():
    """Calls with PyTorch tensors take the Python path."""
    with ExitStack() as patches:
        for operation in OPERATIONS:
            shortcut = operation.shortcut
            declining = SimpleNamespace(
                run=lambda *_: False,
                launch=lambda operation, arguments: arguments.update(UNSEEN.run(operation, arguments)),
                **{
                    name: getattr(shortcut, name)
                    for name in ("is_observed", "is_traced", "kind_for_autograd")
                },
            )
            patches.enter_context(mock.patch.object(operation, "shortcut", declining))
        yield


@contextmanager
def moved_to(placement, poison=0xFF):
    """Outputs, scratch and the gaps between elements start as `poison` bytes, by default NaN and -1."""
    allocate = UNSEEN.allocate

    def allocate_poisoned(*arguments):
        result = allocate(*arguments)
        result.untyped_storage().fill_(poison)
        return result

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(UNSEEN, "allocate", allocate_poisoned))
        patches.enter_context(without_shortcut())
        for operation in OPERATIONS:
            moving = SimpleNamespace(run=partial(_call_in, placement, poison, operation, operation.function))
            patches.enter_context(mock.patch.object(operation, "function", moving))
        yield
