"""Patching one module, and keeping it patched through pickles and copies."""

from functools import cache
from typing import Any

import torch

from surekern._transformers.classes import Plan, original_of, plan_of, subclass, variants_of
from surekern._transformers.families import FAMILIES
from surekern._transformers.family import Left

WRAPPED = "another library has wrapped it"


def examine(module: torch.nn.Module) -> tuple[Plan, list[str]]:
    """How it would be served, and why anything would be left."""
    names = variants_of(original_of(type(module))).names
    verdicts = [(family, verdict) for family in FAMILIES if (verdict := family.examine(module, names))]
    plan = tuple((family, verdict) for family, verdict in verdicts if not isinstance(verdict, Left))
    reasons = [verdict.reason for _, verdict in verdicts if isinstance(verdict, Left)]
    if "forward" in vars(module):  # it hides the class's
        return (), [WRAPPED] if functions_of(plan) else reasons
    return plan, reasons


def functions_of(plan: Plan) -> list[str]:
    return [served.function for _, served in plan if served.function]


def patched_class(kind: type, plan: Plan) -> Any:
    return variants_of(original_of(kind)).patched(plan, _reduce)


def apply(module: torch.nn.Module, plan: Plan) -> None:
    """An empty plan unpatches."""
    if plan or plan_of(type(module)):
        module.__class__ = patched_class(type(module), plan) if plan else original_of(type(module))


def _reduce(module: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
    return load_patched, (original_of(type(module)),), module.__getstate__()


def load_patched(kind: type) -> Any:
    """An empty module, which is patched anew once it has its state.

    Pickles hold this function's module, name and argument, so those must never change.
    """
    return object.__new__(_loading(kind))


@cache
def _loading(kind: type) -> type:
    def set_state(module: torch.nn.Module, state: Any) -> None:
        module.__class__ = kind
        module.__setstate__(state)
        apply(module, examine(module)[0])

    return subclass(kind, (), {"__setstate__": set_state})
