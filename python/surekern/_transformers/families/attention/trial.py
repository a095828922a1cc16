"""What a model's attention function does with its arguments. Each model has its own, so it is tried."""

from collections.abc import Callable
from functools import cache
from itertools import combinations
from typing import Any

import torch

from surekern._transformers.trials import apart, random_numbers
from surekern.fmha import attention

# What may change the result. A function may ignore any, as SDPA does sinks.
MASK, MODULE_SINKS = "attention_mask", "module.sinks"
_TERMS = (MASK, MODULE_SINKS, "scaling", "softcap", "position_bias", "s_aux")
# The keys have fewer heads than the queries.
GROUPED = "module.num_key_value_groups"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def terms_applied(function: Callable[..., Any], given: tuple[str, ...]) -> tuple[str, ...] | None:
    """Those of the given arguments that it applies as surekern would, or None if it does anything else."""
    return _remembered(function, given)


@cache
def _remembered(function: Callable[..., Any], given: tuple[str, ...]) -> tuple[str, ...] | None:
    return apart(_try, function, given)


class _Layer:
    """Has what is known to matter, and notices a look at anything else."""

    def __init__(self, groups: int, sinks: torch.Tensor | None) -> None:
        self.num_key_value_groups, self.sinks, self.training = groups, sinks, False
        self.was_asked_for_more = False

    def __getattr__(self, name: str) -> Any:
        self.was_asked_for_more = True
        raise AttributeError(name)


class _Untouchable:
    """For an argument that must not matter."""

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


def _try(function: Callable[..., Any], given: tuple[str, ...]) -> tuple[str, ...] | None:
    draw, groups = random_numbers(), 2 if GROUPED in given else 1
    q, k, v = draw(2, 4, 5, 8), draw(2, 4 // groups, 7, 8), draw(2, 4 // groups, 7, 8)
    q[1] *= 50  # large scores show a cap
    samples = [draw(2, 1, 5, 7), draw(4), 0.6, 1.5, draw(1, 4, 5, 7), draw(4)]
    terms = {name: value for name, value in zip(_TERMS, samples, strict=True) if name in given}

    options: dict[str, Any] = {name: terms.get(name, _Untouchable()) for name in given if name != GROUPED}
    layer, mask = _Layer(groups, options.pop(MODULE_SINKS, None)), options.pop(MASK, None)
    try:
        expected, _ = function(layer, q, k, v, mask, **{"is_causal": False, "dropout": 0.0, **options})
    except Exception:  # whatever a foreign function raises, it needs something that is not known
        return None
    if layer.was_asked_for_more or getattr(expected, "shape", None) != (2, 5, 4, 8):
        return None
    for count in range(len(terms), -1, -1):
        for names in combinations(terms, count):
            actual = _attend(q, k, v, {name: terms[name] for name in names})
            if not {MODULE_SINKS, "s_aux"} <= {*names} and torch.allclose(
                actual, expected.float(), atol=2e-4
            ):
                return names
    return None


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, terms: dict[str, Any]) -> Any:
    biases = [terms[name] for name in (MASK, "position_bias") if name in terms]
    return attention(
        *(each.transpose(1, 2) for each in (q, k, v)),
        mask=sum(biases) if biases else None,
        scale=terms.get("scaling"),
        softcap=terms.get("softcap"),
        sinks=terms.get(MODULE_SINKS, terms.get("s_aux")),
    )
