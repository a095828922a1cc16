"""Rotary embeddings. A model's `apply_rotary_pos_emb` is tried on a few numbers.

Most such functions take a column of `cos` and `sin` for each column of a head, and are rotations only if each
angle is there twice. So the module that makes the tables is tried too, and notes that on them.
"""

import copy
import inspect
from dataclasses import dataclass, replace
from functools import partial, wraps
from itertools import product
from typing import Any

import torch

import surekern
from surekern._transformers.classes import original_of
from surekern._transformers.family import Family, Forward, Served, defined_beside
from surekern._transformers.leaving import why_unserved
from surekern._transformers.notes import counting_edits, note, noted
from surekern._transformers.rebinding import plain_function
from surekern._transformers.trials import apart, attempt, random_numbers

_NAME = "apply_rotary_pos_emb"
_LARGEST = 1024
# How a table repeats its angles.
_HALVES, _NEIGHBOURS = "halves", "neighbours"


def _once(table: torch.Tensor, repeat: str | None) -> torch.Tensor:
    if repeat is None:
        return table
    return table[..., : table.shape[-1] // 2] if repeat == _HALVES else table[..., ::2]


def _twice(angles: torch.Tensor, repeat: str) -> torch.Tensor:
    return torch.cat([angles, angles], -1) if repeat == _HALVES else angles.repeat_interleave(2, -1)


@dataclass(frozen=True)
class _Rotation:
    """What a function computes."""

    arrays: int
    """q and k, or one of them."""
    interleaved: bool
    repeat: str | None
    reads_repeats: bool
    default_axis: int = 1
    may_pass_columns: bool = True
    promotes: bool = False
    """Its results have the tables' type, if that is wider."""

    def of(self, functions: Any, heads: list[Any], cos: Any, sin: Any, heads_axis: int) -> Any:
        if self.promotes:
            heads = [x.to(torch.promote_types(x.dtype, cos.dtype)) for x in heads]
        q, k, *_ = *[x.transpose(heads_axis, 2) for x in heads], None
        turned = functions.rope(
            q, k, _once(cos, self.repeat), _once(sin, self.repeat), interleaved=self.interleaved
        )
        results = tuple(x.transpose(heads_axis, 2) for x in turned[: self.arrays])
        return results if self.arrays > 1 else results[0]

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None if the call is of another kind than was tried."""
        names = _parameters(self.arrays)
        values = dict(zip(names, args, strict=False)) | kwargs
        axis = values.get("unsqueeze_dim", self.default_axis)
        *heads, cos, sin = arrays = [values.get(name) for name in names[:-1]]
        is_known = len(values) == len(args) + len(kwargs) and all(name in names for name in values)
        if not is_known or any(array is None for array in arrays) or why_unserved(*arrays):
            return None
        return self.of(surekern, heads, cos, sin, axis) if self._fits(heads, cos, sin, axis) else None

    def _fits(self, heads: list[Any], cos: Any, sin: Any, axis: int) -> bool:
        if self.reads_repeats and any(noted(table, str) != self.repeat for table in (cos, sin)):
            return False
        if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
            return False
        if axis not in (1, 2) or cos.ndim != 3 or cos.shape != sin.shape or any(x.ndim != 4 for x in heads):
            return False
        forms = [(x.shape[0], x.shape[3 - axis], x.shape[3], x.dtype) for x in heads]
        (batch, length, size, _), turned = forms[0], cos.shape[-1] * (1 if self.repeat else 2)
        return bool(
            forms[-1] == forms[0]
            and cos.dtype == sin.dtype
            and cos.shape[0] in (1, batch)
            and cos.shape[1] in (1, length)
            and turned % 2 == 0
            and turned <= size <= _LARGEST
            and (turned == size or self.may_pass_columns)
        )


def _parameters(arrays: int) -> list[str]:
    return [*(["q", "k"] if arrays == 2 else ["x"]), "cos", "sin", "unsqueeze_dim"]


def _recognise(function: Any) -> _Rotation | None:
    parameters = attempt(lambda: inspect.signature(function).parameters) or {}
    arrays = len(parameters) - 3
    if arrays not in (1, 2) or list(parameters) != _parameters(arrays):
        return None
    # Those that need nothing of the tables come first.
    tables = [(None, False), (_HALVES, False), (_HALVES, True), (_NEIGHBOURS, True)]
    for (repeat, reads_repeats), interleaved in product(tables, (False, True)):
        rotation = _Rotation(arrays, interleaved, repeat, reads_repeats, parameters["unsqueeze_dim"].default)
        agrees = partial(_agrees, function)
        if agrees(rotation, axis=1) and agrees(rotation, axis=2):
            rotation = replace(rotation, may_pass_columns=agrees(rotation, size=20))
            typed = (replace(rotation, promotes=promotes) for promotes in (False, True))
            return next((each for each in typed if agrees(each, dtype=torch.bfloat16)), None)
    return None


def _agrees(
    function: Any, rotation: _Rotation, axis: int = 1, size: int = 12, dtype: torch.dtype = torch.float32
) -> bool:
    draw = random_numbers()
    heads = [draw(2, 5, count, size).transpose(axis, 2).to(dtype) for count in (4, 3)[: rotation.arrays]]
    if rotation.repeat and rotation.reads_repeats:
        cos, sin = (_twice(draw(2, 5, 6), rotation.repeat) for _ in range(2))
    else:
        cos, sin = (draw(2, 5, 12 if rotation.repeat else 6) for _ in range(2))
    ours = rotation.of(surekern.rotary, heads, cos, sin, axis)
    tolerance = 1e-5 if dtype == torch.float32 else 0.1
    compare = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    return bool(attempt(lambda: compare(ours, function(*heads, cos, sin, axis)) is None))


class _StandIn:
    def __init__(self, own: Any) -> None:
        self._own, self._rotation = own, apart(_recognise, plain_function(own))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = None if self._rotation is None else self._rotation.serve(args, kwargs)
        return self._own(*args, **kwargs) if result is None else result


def _examine(module: torch.nn.Module, names: frozenset[str]) -> Served | None:
    functions = defined_beside(module, _NAME) if _NAME in names else []
    return Served("rope") if any(apart(_recognise, function) for function in functions) else None


@dataclass(frozen=True)
class _Tables(Served):
    repeat: str
    position_axes: tuple[int, ...]
    """The numbers of axes of `position_ids` that were tried."""

    def forward(self, rebound: Forward, own: Forward) -> Forward:
        @wraps(own)
        def forward(module: Any, x: Any, position_ids: Any, *args: Any, **kwargs: Any) -> Any:
            tables = counting_edits(rebound, module, x, position_ids, *args, **kwargs)
            if getattr(position_ids, "ndim", None) in self.position_axes:
                for table in tables:
                    note(table, self.repeat)
            return tables

        return forward


def _examine_tables(module: torch.nn.Module, names: frozenset[str]) -> Served | None:
    kind = original_of(type(module))
    if not kind.__name__.endswith("RotaryEmbedding"):
        return None
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    if [each.name for each in parameters] not in (["x", "position_ids"], ["x", "position_ids", "layer_type"]):
        return None
    if parameters[1].default is not inspect.Parameter.empty:
        return None
    kinds = [[each] for each in getattr(module, "layer_types", [None])] if len(parameters) == 3 else [[]]
    return apart(_recognise_tables, module, kinds)


def _recognise_tables(module: Any, layer_types: list[list[Any]]) -> _Tables | None:
    """With three axes, `position_ids` has a time, a height and a width for each token."""
    draw, found = random_numbers(), {}
    buffers = {
        name: draw(*buffer.shape) if buffer.is_floating_point() else attempt(buffer.cpu)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    }
    for shape in ((2, 5), (3, 2, 5)):
        trial: Any = object.__new__(original_of(type(module)))
        # A module may replace its buffers, for a longer or a shorter context.
        vars(trial).update(
            {
                name: copy.copy(value) if isinstance(value, (dict, set)) else value
                for name, value in vars(module).items()
            }
        )
        trial._buffers.update(buffers)
        positions = (4 * draw(*shape)).abs().long()
        results = [
            attempt(type(trial).forward, trial, draw(2, 5, 8), positions, *each) for each in layer_types
        ]
        if results and all(isinstance(each, tuple) and all(map(torch.is_tensor, each)) for each in results):
            found[len(shape)] = [table for each in results for table in each]
    tables = [table for each in found.values() for table in each]
    for repeat in (_HALVES, _NEIGHBOURS):
        if tables and all(table.ndim and _holds_twice(table, repeat) for table in tables):
            return _Tables(None, repeat, tuple(found))
    return None


def _holds_twice(table: torch.Tensor, repeat: str) -> bool:
    """Up to rounding: a vectorised cosine may round the end of an array in another way."""
    expected = _twice(_once(table, repeat), repeat)
    return expected.shape == table.shape and torch.allclose(expected, table, atol=1e-6)


FAMILY = Family(_examine, {_NAME: _StandIn})
TABLES = Family(_examine_tables)
