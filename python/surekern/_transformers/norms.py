"""Recognising a model's norms. Each model has classes of its own, so they are tried, not trusted by name."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import surekern
from surekern._transformers.leaving import say_left, why_unserved

WHY_LEFT = "it is no plain RMSNorm, LayerNorm or RMSNorm gated by SiLU, or another library has wrapped it"

TypePairs = tuple[tuple[torch.dtype, torch.dtype], ...]
_MIXED_TYPES: TypePairs = tuple(
    pair
    for narrow in (torch.float16, torch.bfloat16)
    for pair in ((narrow, torch.float32), (torch.float32, narrow))
)


def normalise(
    module: Any, function: str, eps: float, weight_offset: float, x: torch.Tensor, casts: TypePairs = ()
) -> Any:
    """For the types of x and the weight that are in `casts`, the module's result has the weight's."""
    if reason := why_unserved(x):
        say_left("a norm", reason)
        return type(module).forward(module, x)
    weight, bias = _parameter(module, "weight"), _parameter(module, "bias")
    y = getattr(surekern, function)(x, weight, bias, eps=eps, weight_offset=weight_offset)
    return y.to(weight.dtype) if weight is not None and (x.dtype, weight.dtype) in casts else y


def _parameter(module: Any, name: str) -> Any:
    """A norm without a weight may keep an unused buffer of that name."""
    return None if name in module._buffers else getattr(module, name, None)


def normalise_gated(
    module: Any,
    eps: float,
    norm_first: bool,
    group_size: int | None,
    x: torch.Tensor,
    gate: torch.Tensor | None = None,
    casts: TypePairs = (),
) -> Any:
    if gate is None or why_unserved(x):
        say_left("a gated norm", why_unserved(x) or "it has no gate")
        return type(module).forward(module, x, gate)
    common, weight = torch.promote_types(x.dtype, gate.dtype), module.weight
    y = surekern.gated_rms_norm(
        x.to(common),
        gate.to(common).expand_as(x),
        weight,
        eps=eps,
        norm_first=norm_first,
        group_size=group_size,
    )
    return y.to(weight.dtype if (x.dtype, weight.dtype) in casts else x.dtype)


FORWARDS = (normalise, normalise_gated)


def is_candidate(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith(("RMSNorm", "LayerNorm", "RMSNormGated"))


def find_forward(module: Any) -> tuple[str, Callable[..., Any]] | None:
    """The name of the function that does what the module does, and a `forward` that calls it."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    parameters = dict(module.named_parameters())
    shapes = {tuple(parameter.shape) for parameter in parameters.values()}
    shapes = shapes or {tuple(getattr(module, "normalized_shape", (16,)))}
    arguments = list(inspect.signature(module.forward).parameters)
    is_gated = arguments[1:] == ["gate"] and parameters.keys() == {"weight"}
    if (
        not isinstance(eps, float)
        or len(arguments) != 1 + is_gated
        or not parameters.keys() <= {"weight", "bias"}
        or [len(shape) for shape in shapes] != [1]
    ):
        return None

    (width,) = shapes.pop()
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    weights = {name: draw(width) for name in parameters}
    x = draw(2, 3, width) + 1
    x[1] *= eps**0.5  # small rows show where eps enters
    inputs = (x, draw(2, 3, width)) if is_gated else (x,)
    expected = _try(module, weights, inputs, torch.float32, torch.float32)
    if expected is None or expected.shape != x.shape:
        return None
    for name, forward, settings in _forms(module, eps, width, is_gated):
        actual = forward(_with_weights(module, weights), *settings, *inputs)
        if torch.allclose(actual, expected.float(), atol=1e-4):
            results = {types: _try(module, weights, inputs, *types) for types in _MIXED_TYPES}
            casts = tuple(types for types, y in results.items() if y is not None and y.dtype == types[1])
            return name, partial(forward, module, *settings, casts=casts)
    return None


def _forms(
    module: Any, eps: float, width: int, is_gated: bool
) -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    if not is_gated:
        for function in ("rms_norm", "layer_norm"):
            yield from ((function, normalise, (function, eps, offset)) for offset in (0.0, 1.0))
        return
    group_size = getattr(module, "group_size", None) or width // getattr(module, "n_groups", 1)
    if width % group_size == 0:
        yield from (("gated_rms_norm", normalise_gated, (eps, first, group_size)) for first in (False, True))


def _with_weights(module: Any, weights: dict[str, torch.Tensor]) -> Any:
    trial = copy.copy(module)
    trial._parameters = {**module._parameters, **weights}
    return trial


def _try(
    module: Any,
    weights: dict[str, torch.Tensor],
    inputs: tuple[torch.Tensor, ...],
    input_type: torch.dtype,
    weight_type: torch.dtype,
) -> torch.Tensor | None:
    trial = _with_weights(module, {name: weight.to(weight_type) for name, weight in weights.items()})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about mixed types, which the model may never use
            result = trial.forward(*(value.to(input_type) for value in inputs))
    except Exception:  # whatever a foreign module raises, it does not take such rows
        return None
    return result if isinstance(result, torch.Tensor) else None
