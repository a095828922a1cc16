"""The class of a patched module: a subclass of its own, of the same name, whose methods call the stand-ins.

Nothing is kept on the instance, so replicas are right, and changing the class back undoes everything.
"""

from collections.abc import Callable
from typing import Any

from surekern._transformers.family import Family, Served
from surekern._transformers.rebinding import CallGraph, StandIns

Plan = tuple[tuple[Family, Served], ...]

_ORIGINAL = "_surekern_original"
_PLAN = "_surekern_plan"
# The classes of these files compute nothing that is served, though some name the registries.
_COMMON_BASES = ("torch.", "transformers.modeling_utils")


def original_of(kind: type) -> Any:
    return vars(kind).get(_ORIGINAL, kind)


def plan_of(kind: type) -> Plan:
    plan: Plan = vars(kind).get(_PLAN, ())
    return plan


def is_under_another_class(kind: type) -> bool:
    """FSDP and parametrisations also give a module a subclass, and may have done so over ours."""
    return hasattr(kind, _ORIGINAL) and _ORIGINAL not in vars(kind)


class Variants:
    """The patched classes of one class."""

    def __init__(self, kind: Any) -> None:
        self._kind, self._graph = kind, CallGraph()
        bases = [base for base in kind.__mro__ if not base.__module__.startswith(_COMMON_BASES)]
        self._methods = {base: self._graph.methods(base) for base in bases}
        self._classes: dict[Plan, type] = {}
        self.names = frozenset(self._graph.names(self._methods))

    def is_current(self) -> bool:
        return self._graph.is_current()

    def patched(self, plan: Plan, reduce: Callable[..., Any]) -> type:
        if plan not in self._classes:
            stand_ins = {name: ours for family, _ in plan for name, ours in family.stand_ins.items()}
            kind: Any = self._rebound(self._kind, stand_ins, {}) or subclass(self._kind, (), {})
            forward = kind.forward
            for _, served in plan:
                forward = served.forward(forward, self._kind.forward)
                for name, attribute in served.attributes().items():
                    setattr(kind, name, attribute)
            if forward is not kind.forward:
                kind.forward = forward
            kind.__reduce_ex__ = reduce
            setattr(kind, _ORIGINAL, self._kind)
            setattr(kind, _PLAN, plan)
            self._classes[plan] = kind
        return self._classes[plan]

    def _rebound(self, kind: type, stand_ins: StandIns, made: dict[type, type | None]) -> type | None:
        """Each base gets a subclass too, just before it in the resolution order, where `super()` finds it."""
        if kind not in made:
            bases = tuple(filter(None, (self._rebound(base, stand_ins, made) for base in kind.__bases__)))
            own = self._methods.get(kind, {})
            methods = {name: self._graph.rebind(method, stand_ins, {}) for name, method in own.items()}
            changed = {name: method for name, method in methods.items() if method is not own[name]}
            made[kind] = subclass(kind, bases, changed) if bases or changed else None
        return made[kind]


_variants: dict[type, Variants] = {}


def variants_of(kind: type) -> Variants:
    """Made anew if another library has since replaced one of the class's methods, or a global of theirs."""
    if kind not in _variants or not _variants[kind].is_current():
        _variants[kind] = Variants(kind)
    return _variants[kind]


def subclass(kind: type, bases: tuple[type, ...], methods: dict[str, Any]) -> type:
    # transformers knows a class by these: for `architectures`, recorded outputs and weight conversions.
    identity = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(kind.__name__, (kind, *bases), identity | methods)
