"""Calls with DTensors: each rank calls the function on its shards. Dynamo traces `call_on_shards`.

Each axis of the mesh splits one of the letters of the function's rule, or nothing, and the arguments are
redistributed to fit. A strategy for DTensor's own dispatcher could not do this: it may not change a seed, and
cannot tell that two axes of the mesh together cut a group of heads.
"""

from math import prod
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from surekern._frameworks import run
from surekern._frameworks.lists import completed
from surekern._frameworks.shard_axes import HEADS, RULES, letters_of
from surekern._frameworks.torch_arguments import tensor_or_number
from surekern._frameworks.torch_operators import checked_eagerly
from surekern._frameworks.torch_tensors import seed_on
from surekern._operation import PER_ROW, Arguments, Operation, Placeholder, Shape

# Beside lengths and settings, these may be plain tensors, which every rank must then hold whole.
_TABLES = ("cos", "sin", "mask", "allowed")


class _Split:
    """How one call is divided among the ranks."""

    def __init__(self, operation: Operation, arguments: Arguments, mesh: Any) -> None:
        self.mesh, self._rule = mesh, RULES[operation.name](arguments)
        self.shapes = _shapes(operation, arguments)
        patterns = {name: each for names, each in self._rule.patterns.items() for name in names.split()}
        self._letters = {name: letters_of(patterns[name], len(shape)) for name, shape in self.shapes.items()}
        self._results = [name for name in operation.written if name in self.shapes]
        # What is written in place cannot move, so the rest follows it.
        leaders = [name for name in self._results if arguments[name] is not None][:1] or list(patterns)
        self.chosen: list[str | None] = []
        for mesh_axis in range(mesh.ndim):
            offered = [self._sharded_letter(name, arguments.get(name), mesh_axis) for name in leaders]
            served = [letter for letter in offered if letter and self._serves(letter, mesh_axis)]
            self.chosen.append(served[0] if served else None)

    def placements(self, name: str) -> tuple[Any, ...]:
        axes = [self._axis(name, letter) for letter in self.chosen]
        return tuple(Replicate() if axis is None else Shard(axis) for axis in axes)

    def gradient_placements(self, name: str) -> tuple[Any, ...]:
        """An input that every shard of the work reads whole has a term of its gradient on each rank."""
        pairs = zip(self.chosen, self.placements(name), strict=True)
        return tuple(
            Partial() if self._takes_part(name, letter) and each.is_replicate() else each
            for letter, each in pairs
        )

    def is_even(self) -> bool:
        ranks = [(letter, self.mesh.size(axis)) for axis, letter in enumerate(self.chosen) if letter]
        return all(size % count == 0 for letter, count in ranks for size in self._sizes(letter))

    def _takes_part(self, name: str, letter: str | None) -> bool:
        return letter is not None and not (letter == HEADS and name in self._rule.apart)

    def _axis(self, name: str, letter: str | None) -> int | None:
        """None also for an axis that broadcasts."""
        axis = self._letters[name].find(letter) if letter else -1
        return None if axis < 0 or self.shapes[name][axis] == 1 else axis

    def _sizes(self, letter: str) -> list[Any]:
        axes = [(shape, self._axis(name, letter)) for name, shape in self.shapes.items()]
        sizes = [shape[axis] for shape, axis in axes if axis is not None]
        return [*sizes, self._rule.groups] if letter == HEADS and self._rule.groups is not None else sizes

    def _sharded_letter(self, name: str, value: Any, mesh_axis: int) -> str | None:
        # A strided shard, which in some versions is a subclass, holds other entries than a chunk.
        if not isinstance(value, DTensor) or type(value.placements[mesh_axis]) is not Shard:
            return None
        placement: Any = value.placements[mesh_axis]
        # No index, because under Dynamo's dynamic shapes the placement's axis is a symbol.
        for axis, letter in enumerate(self._letters[name]):
            if (
                axis == placement.dim
                and letter not in "." + self._rule.whole
                and self.shapes[name][axis] != 1
            ):
                return letter
        return None

    def _serves(self, letter: str, mesh_axis: int) -> bool:
        if any(self._takes_part(name, letter) and self._axis(name, letter) is None for name in self._results):
            return False
        earlier = [self.mesh.size(axis) for axis, each in enumerate(self.chosen) if each == letter]
        ranks, sizes = prod([*earlier, self.mesh.size(mesh_axis)]), self._sizes(letter)
        are_equal = all(size == sizes[0] for size in sizes)
        if all(size % ranks == 0 for size in sizes):
            return are_equal or letter == HEADS
        # Uneven shards may leave a rank without rows, but not without heads.
        fills_every_rank = (ranks - 1) * ((sizes[0] + ranks - 1) // ranks) < sizes[0]
        return are_equal and not earlier and (letter != HEADS or fills_every_rank)


def _shapes(operation: Operation, arguments: Arguments) -> dict[str, Shape]:
    """Of the tensors that are given, and of the results that are wanted."""
    shapes = {name: tuple(each.shape) for name, each in arguments.items() if isinstance(each, torch.Tensor)}
    for output in operation.outputs:
        if output.name not in shapes and operation.wants(output, arguments):
            shape = operation.shape_of(output, arguments)
            shapes[output.name] = shapes[operation.first] if shape is None else shape
    return shapes


def _common_mesh(operation: Operation, arguments: Arguments) -> Any:
    names = [name for name, value in arguments.items() if isinstance(value, DTensor)]
    mesh = arguments[names[0]].device_mesh
    for name, value in arguments.items():
        label = f"{operation.name}: {name}"
        if isinstance(value, DTensor):
            if value.device_mesh != mesh:
                raise ValueError(f"{label} is on another device mesh than {names[0]}")
        elif isinstance(value, torch.Tensor) and not _may_be_plain(operation, name):
            raise TypeError(
                f"{label} is a plain tensor, but {names[0]} is a DTensor; it may be a shard or the whole, "
                "so say which with DTensor.from_local"
            )
    if mesh.get_coordinate() is None:
        raise ValueError(f"{operation.name}: this rank is not part of the device mesh of {names[0]}")
    return mesh


def _may_be_plain(operation: Operation, name: str) -> bool:
    if operation.kinds[name] in PER_ROW or name in _TABLES:
        return True
    return name not in operation.written and DTensor._op_dispatcher._allow_implicit_replication


def _lists_as_tensors(operation: Operation, arguments: Arguments) -> Arguments:
    arguments, device = dict(arguments), arguments[operation.first].device
    for name, kind in operation.inputs.items():
        if operation.is_list(name, arguments[name]):
            label = f"{operation.name}: {name}"
            values = completed(label, name, arguments[name])
            arguments[name] = tensor_or_number(label, kind, values, device)[0]
    return arguments


def _check_written(operation: Operation, arguments: Arguments, split: _Split) -> None:
    for name in operation.written:
        if arguments[name] is not None and tuple(arguments[name].placements) != split.placements(name):
            raise ValueError(
                f"{operation.name}: {name} has placements {arguments[name].placements}, and is written in "
                f"place, but this call can only write it as {split.placements(name)}; redistribute it first"
            )


def _own_shard(name: str, tensor: Any, split: _Split) -> Any:
    wanted, whole = split.placements(name), (Replicate(),) * split.mesh.ndim
    if not isinstance(tensor, DTensor):
        if wanted == whole and not tensor.requires_grad:
            return tensor
        tensor = DTensor.from_local(tensor, split.mesh, whole, run_check=False)
    # Even where it moves nothing, `redistribute` would sum a partial gradient at once.
    if tuple(tensor.placements) != wanted:
        tensor = tensor.redistribute(split.mesh, wanted)
    return tensor.to_local(grad_placements=split.gradient_placements(name))


def _joined(name: str, shard: torch.Tensor, split: _Split) -> DTensor:
    if split.is_even():
        return DTensor.from_local(shard, split.mesh, split.placements(name), run_check=False)
    shape = split.shapes[name]
    whole: Any = {
        "shape": torch.Size(shape),
        "stride": tuple(prod(shape[i + 1 :]) for i in range(len(shape))),
    }
    return DTensor.from_local(
        shard.contiguous(), split.mesh, split.placements(name), run_check=False, **whole
    )


def _seed_for_shard(device: torch.device, split: _Split) -> torch.Tensor:
    """Replicas get the same and shards different ones, whether or not the ranks' generators agree."""
    mesh, number = split.mesh, 0
    for mesh_axis, letter in enumerate(split.chosen):
        if letter:
            number = number * mesh.size(mesh_axis) + mesh.get_local_rank(mesh_axis)
    agreement = [Replicate() if letter else Partial("max") for letter in split.chosen]
    return DTensor.from_local(seed_on(device), mesh, agreement, run_check=False).full_tensor() ^ number


def call_on_shards(operation: Operation, arguments: Arguments) -> Arguments:
    if operation.has_state:
        raise operation.untraceable()
    mesh = _common_mesh(operation, arguments)
    arguments = _lists_as_tensors(operation, arguments)
    split = _Split(operation, arguments, mesh)
    _check_written(operation, arguments, split)
    own = {
        name: _own_shard(name, value, split) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }
    if arguments.get("seed") is Placeholder.FRESH_SEED:
        own["seed"] = _seed_for_shard(own[operation.first].device, split)
    shards = run(operation, own)
    new = [name for name in operation.written if arguments[name] is None and name in split.shapes]
    return arguments | {name: _joined(name, shards[name], split) for name in new}


def call_on_shards_eagerly(operation: Operation, arguments: Arguments) -> Arguments:
    """The whole call is checked first, so that a mistake raises on every rank, and none waits for another."""
    _common_mesh(operation, arguments)
    if not operation.has_state:
        arguments = checked_eagerly(operation, arguments)
    results = call_on_shards(operation, arguments)
    # Autograd must learn that a DTensor which it saved has been overwritten.
    increment_version([arguments[name] for name in operation.written if arguments[name] is not None])
    return results
