"""What a model's attention function does with its arguments. Each model has its own, so it is tried."""

from collections.abc import Callable
from functools import cache
from itertools import combinations
from typing import Any

import torch

from surekern._transformers.trials import apart, attempt, random_numbers
from surekern.fmha import attention

# What may change the result. A function may ignore any, as SDPA does sinks.
MASK, MODULE_SINKS = "attention_mask", "module.sinks"
_TERMS = (MASK, MODULE_SINKS, "scaling", "softcap", "position_bias", "s_aux")
# The keys have fewer heads than the queries.
GROUPED = "module.num_key_value_groups"
# Some functions apply their dropout only then.
TRAINING = "module.training"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def terms_applied(function: Callable[..., Any], given: tuple[str, ...]) -> tuple[str, ...] | None:
    """Those of the given arguments that it applies as surekern would, or None if it does anything else."""
    return _remembered(function, given)


@cache
def _remembered(function: Callable[..., Any], given: tuple[str, ...]) -> tuple[str, ...] | None:
    return apart(_try, function, given)


class _Layer:
    """Has what is known to matter, and notices a look at anything else."""

    def __init__(self, groups: int, sinks: torch.Tensor | None, training: bool) -> None:
        self.num_key_value_groups, self.sinks, self.training = groups, sinks, training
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

    keywords = [name for name in given if name not in (GROUPED, TRAINING)]
    options: dict[str, Any] = {name: terms.get(name, _Untouchable()) for name in keywords}
    layer, mask = _Layer(groups, options.pop(MODULE_SINKS, None), TRAINING in given), options.pop(MASK, None)

    def own(values: torch.Tensor, dropout: float) -> torch.Tensor | None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            settings = {"is_causal": False, **options, "dropout": dropout}
            out = attempt(lambda: function(layer, q, k, values, mask, **settings)[0].float())
        return None if layer.was_asked_for_more or getattr(out, "shape", None) != (2, 5, 4, 8) else out

    expected, of_dropout = own(v, 0.0), _dropout_applied(own, v.shape) if "dropout" in given else ()
    if expected is None or of_dropout is None:
        return None
    for count in range(len(terms), -1, -1):
        for names in combinations(terms, count):
            actual = _attend(q, k, v, {name: terms[name] for name in names})
            if not {MODULE_SINKS, "s_aux"} <= {*names} and torch.allclose(actual, expected, atol=2e-4):
                return *names, *of_dropout
    return None


def _dropout_applied(own: Callable[..., torch.Tensor | None], shape: torch.Size) -> tuple[str, ...] | None:
    """These values give four keys' weights, each twice. Dropout of the result would tell the copies apart."""
    values = torch.eye(shape[2])[:, :4].repeat(1, 2).expand(shape).contiguous()
    weights, dropped = own(values, 0.0), own(values, 0.25)
    if weights is None or dropped is None:
        return None
    if torch.allclose(dropped, weights):
        return ()
    is_kept = dropped[..., :4] != 0
    is_usual = torch.allclose(dropped, weights * is_kept.repeat(1, 1, 1, 2) / 0.75, atol=1e-5)
    # The first sequence's weights are not 0 by themselves. No axis may share one pattern.
    varies = all(is_kept[0].diff(dim=axis).any() for axis in range(3))
    return ("dropout",) if is_usual and varies else None


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, terms: dict[str, Any]) -> Any:
    biases = [terms[name] for name in (MASK, "position_bias") if name in terms]
    return attention(
        *(each.transpose(1, 2) for each in (q, k, v)),
        mask=sum(biases) if biases else None,
        **score_of(terms),
    )


def score_of(terms: dict[str, Any]) -> dict[str, Any]:
    """From the values of the terms that a function applies, to surekern's keywords."""
    sinks = terms.get(MODULE_SINKS, terms.get("s_aux"))
    return {"scale": terms.get("scaling"), "softcap": terms.get("softcap"), "sinks": sinks}
