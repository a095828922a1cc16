"""Gated MLPs. A module's `forward` is run on symbols, to show that it is just `down(act(gate) * up)`."""

import inspect
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch.nn import functional

import surekern
from surekern._transformers.classes import original_of
from surekern._transformers.family import Family, Forward, Served
from surekern._transformers.leaving import why_unserved
from surekern._transformers.trials import apart, attempt, random_numbers

_ENDINGS = ("MLP", "Mlp", "FeedForward", "FFN", "Expert")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class _Symbol:
    """A value, as the `step` that made it of its `operands`. Any other use of it raises."""

    def __init__(self, steps: list["_Symbol"], step: Any, *operands: "_Symbol") -> None:
        self._steps, self._step, self._operands = steps, step, operands
        steps.append(self)

    def __mul__(self, other: "_Symbol") -> "_Symbol":
        return _Symbol(other._steps, torch.mul, self, other)

    def __bool__(self) -> bool:
        raise TypeError

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Symbol", ...]:
        if (chunks, dim) != (2, -1):
            raise TypeError
        return _Symbol(self._steps, 0, self), _Symbol(self._steps, 1, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> "_Symbol":
        (x,) = args
        return _Symbol(x._steps, function, x)


class _Children:
    """Stands for a module. Its children make symbols, and it has no other attribute."""

    def __init__(self, module: torch.nn.Module) -> None:
        for name, _ in module.named_children():
            setattr(self, name, lambda x, name=name: _Symbol(x._steps, name, x))


@dataclass(frozen=True)
class _GatedMlp(Served):
    projections: tuple[str, ...]
    """In the order of their calls. A single one gives both halves."""
    gate_first: bool
    activation: str
    activation_module: tuple[str, type] | None
    down: str

    def forward(self, rebound: Forward, own: Forward) -> Forward:
        @wraps(own)
        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            (x,) = inspect.signature(own).bind(module, *args, **kwargs).args[1:] if kwargs else args
            projected = [getattr(module, name)(x) for name in self.projections]
            halves = projected if len(projected) == 2 else projected[0].chunk(2, -1)
            gate, up = halves if self.gate_first else halves[::-1]
            activate = (
                getattr(module, self.activation_module[0]) if self.activation_module else functional.silu
            )
            if self._may_fuse(activate, gate, up):
                return getattr(module, self.down)(
                    surekern.gated_activation(gate, up, activation=self.activation)
                )
            return getattr(module, self.down)(activate(gate) * up)

        return forward

    def _may_fuse(self, activate: Any, gate: Any, up: Any) -> bool:
        if self.activation_module and (
            type(activate) is not self.activation_module[1]
            or any(getattr(activate, hooks) for hooks in _HOOKS)
        ):
            return False
        return not why_unserved(gate, up) and (gate.shape, gate.dtype) == (up.shape, up.dtype)


def _examine(module: torch.nn.Module, names: frozenset[str]) -> Served | None:
    found: Served | None = (
        apart(attempt, _recognise, module) if type(module).__name__.endswith(_ENDINGS) else None
    )
    return found


def _recognise(module: Any) -> _GatedMlp | None:
    """It may also raise for a module of another form."""
    forward, steps = original_of(type(module)).forward, list[_Symbol]()
    if len(inspect.signature(forward).parameters) != 2 or not _reads_only_children(forward, module):
        return None
    x = _Symbol(steps, None)
    result = forward(_Children(module), x)
    (product,) = result._operands
    if product._step is not torch.mul or not isinstance(result._step, str):
        return None
    for activated, up in (product._operands, product._operands[::-1]):
        (gate,) = activated._operands
        halves = [each for each in steps if each is gate or each is up]
        is_fused = [each._step for each in halves] == [0, 1] and gate._operands == up._operands
        projections = gate._operands if is_fused else halves
        if len(steps) != 6 + is_fused or any(
            not isinstance(each._step, str) or each._operands != (x,) for each in projections
        ):
            continue
        child = getattr(module, activated._step) if isinstance(activated._step, str) else None
        if activation := "silu" if activated._step is functional.silu else _activation_of(child):
            named = None if child is None else (activated._step, type(child))
            names = tuple(each._step for each in projections)
            return _GatedMlp("gated_activation", names, halves[0] is gate, activation, named, result._step)
    return None


def _reads_only_children(forward: Any, module: Any) -> bool:
    """Symbols cannot see a branch on a global, or on `getattr` with a default."""
    allowed = {*dict(module.named_children()), "chunk", "F", "nn", "torch", "functional", "silu"}
    return allowed.issuperset(forward.__code__.co_names) and not forward.__closure__


def _activation_of(child: Any) -> str | None:
    if child is None or any(True for _ in (*child.parameters(), *child.buffers(), *child.children())):
        return None
    x = torch.cat([3 * random_numbers()(200), torch.tensor([-1e4, -30, 0, 30, 1e4])])
    expected = type(child).forward(child, x.clone())
    ours = partial(surekern.activation.gated_activation, x, torch.ones_like(x))
    kinds = ("silu", "gelu", "gelu_tanh")
    return next((kind for kind in kinds if torch.allclose(ours(activation=kind), expected, atol=2e-6)), None)


FAMILY = Family(_examine)
