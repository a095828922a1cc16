"""Attention layers, which look their function up in transformers' registry."""

import inspect
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from surekern._transformers.classes import original_of, variants_of
from surekern._transformers.families.attention.by_name import IMPLEMENTATION
from surekern._transformers.families.attention.serving import WEIGHTS_WANTED, serve, serve_batch
from surekern._transformers.families.batching import rehearsal
from surekern._transformers.family import Family, Forward, Left, Served
from surekern._transformers.leaving import or_own, say_left
from surekern._transformers.rebinding import ObjectStandIn

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
# What continuous batching makes of these two.
_PAGED = ("paged|eager", "paged|sdpa")


class _Registry(ObjectStandIn):
    def get_interface(self, attn_implementation: str, default: Forward) -> Forward:
        function = self._own.get_interface(attn_implementation, default)
        return _stand_in(attn_implementation, function, function is default)

    def __getitem__(self, implementation: str) -> Forward:
        return _stand_in(implementation, self._own[implementation], False)


def _stand_in(implementation: str, own: Forward, is_eager: bool) -> Forward:
    if is_eager or own is sdpa_attention_forward:
        return partial(or_own, "attention", partial(serve, own, own is sdpa_attention_forward), own)
    if implementation in _PAGED:
        return partial(_paged, own)
    if implementation != IMPLEMENTATION:
        say_left("attention", _why_foreign(implementation))
    return own


def _paged(own: Forward, /, *args: Any, **options: Any) -> Any:
    if rehearsal.KEYWORD not in options:  # no step, but the manager's look at the layers' shapes
        return own(*args, **options)
    return or_own("attention", serve_batch, own, *args, **options)


def _why_foreign(implementation: str) -> str:
    return f'its attention implementation is "{implementation}", and not transformers\' "sdpa" or "eager"'


@dataclass(frozen=True)
class _Layer(Served):
    def forward(self, rebound: Forward, own: Forward) -> Forward:
        """A layer that is told to return its weights may not tell its attention function."""
        parameters = list(inspect.signature(own).parameters)
        if "output_attentions" not in parameters:
            return rebound
        place = parameters.index("output_attentions")

        @wraps(own)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if args[place] if place < len(args) else kwargs.get("output_attentions"):
                say_left("attention", WEIGHTS_WANTED)
                return own(*args, **kwargs)
            return rebound(*args, **kwargs)

        return forward


def _examine(module: torch.nn.Module, names: frozenset[str]) -> Served | Left | None:
    if _REGISTRY in names:
        implementation = getattr(getattr(module, "config", None), "_attn_implementation", None)
        is_known = implementation in (None, "eager", "sdpa", IMPLEMENTATION, *_PAGED)
        return _Layer("attention") if is_known else Left(_why_foreign(str(implementation)))
    if not type(module).__name__.endswith("Attention"):
        return None
    for inner in module.modules():  # a module that only holds the attention is not the one to name
        is_attention = inner is not module and type(inner).__name__.endswith("Attention")
        if is_attention or _REGISTRY in variants_of(original_of(type(inner))).names:
            return None
    return Left("it computes its attention itself, and not through transformers' registry")


FAMILY = Family(_examine, {_REGISTRY: _Registry})
