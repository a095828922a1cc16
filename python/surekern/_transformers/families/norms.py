"""Norms. Each model has classes of its own, so they are tried, not trusted by name."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch

import surekern
from surekern._transformers.classes import original_of
from surekern._transformers.family import Family, Forward, Left, Served
from surekern._transformers.leaving import say_left, why_unserved
from surekern._transformers.trials import apart, attempt, random_numbers

_GATED = "gated_rms_norm"
_LEFT = Left("it is no plain RMSNorm, LayerNorm or RMSNorm gated by SiLU")

TypePairs = tuple[tuple[torch.dtype, torch.dtype], ...]
_MIXED_TYPES: TypePairs = tuple(
    pair
    for narrow in (torch.float16, torch.bfloat16)
    for pair in ((narrow, torch.float32), (torch.float32, narrow))
)


@dataclass(frozen=True)
class Norm(Served):
    function: str
    casts: TypePairs = ()
    """For these types of x and the weight, the module's result has the weight's."""
    weight_offset: float = 0.0
    norm_first: bool = False
    group_size: int | None = None

    def forward(self, rebound: Forward, own: Forward) -> Forward:
        @wraps(own)
        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self.call(own, module, args, kwargs)

        return forward

    def call(self, own: Forward, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = args
        if kwargs:
            inputs = inspect.signature(own).bind(module, *args, **kwargs).args[1:]
        weight, bias = _parameter(module, "weight"), _parameter(module, "bias")
        if reason := self._why_left(inputs, weight, bias):
            say_left("a norm", reason)
            return own(module, *args, **kwargs)
        return self.compute(surekern, inputs, weight, bias, _eps(module))

    def compute(self, functions: Any, inputs: tuple[Any, ...], weight: Any, bias: Any, eps: float) -> Any:
        x, function = inputs[0], getattr(functions, self.function)
        if self.function == _GATED:
            common = torch.promote_types(x.dtype, inputs[1].dtype)
            gate = inputs[1].to(common).expand_as(x)
            settings = {"eps": eps, "norm_first": self.norm_first, "group_size": self.group_size}
            y = function(x.to(common), gate, weight, **settings)
        else:
            y = function(x, weight, bias, eps=eps, weight_offset=self.weight_offset)
        dtype = weight.dtype if weight is not None and (x.dtype, weight.dtype) in self.casts else x.dtype
        return y if y.dtype == dtype else y.to(dtype)

    def _why_left(self, inputs: tuple[Any, ...], weight: Any, bias: Any) -> str | None:
        if len(inputs) != 1 + (self.function == _GATED) or inputs[0] is None or inputs[-1] is None:
            return "it has no gate" if self.function == _GATED else "it is not given one tensor"
        if reason := why_unserved(*inputs, weight, bias):
            return reason
        if weight is not None and inputs[0].shape[-1:] != weight.shape:
            return "its rows are not as wide as its weight"
        return None


def _parameter(module: Any, name: str) -> Any:
    """A norm without a weight may keep an unused buffer of that name."""
    if name in module._parameters:
        return module._parameters[name]
    return None if name in module._buffers else getattr(module, name, None)


def _eps(module: Any) -> Any:
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else getattr(module, "eps", None)
    # PyTorch's default is that of the type that it computes in.
    return 2.0**-23 if eps is None and isinstance(module, torch.nn.RMSNorm) else eps


def _examine(module: Any, names: frozenset[str]) -> Served | Left | None:
    if not type(module).__name__.endswith(("RMSNorm", "LayerNorm", "RMSNormGated")):
        return None
    return apart(_recognise, module) or _LEFT


def _recognise(module: Any) -> Norm | None:
    eps, parameters = _eps(module), dict(module.named_parameters())
    shapes = {tuple(parameter.shape) for parameter in parameters.values()}
    shapes = shapes or {tuple(getattr(module, "normalized_shape", (16,)))}
    arguments = list(inspect.signature(original_of(type(module)).forward).parameters)[1:]
    is_gated = arguments[1:] == ["gate"] and parameters.keys() == {"weight"}
    if (
        not isinstance(eps, float)
        or len(arguments) != 1 + is_gated
        or not parameters.keys() <= {"weight", "bias"}
        or [len(shape) for shape in shapes] != [1]
    ):
        return None

    (width,) = shapes.pop()
    draw = random_numbers()
    weights = {name: draw(width) for name in parameters}
    x = draw(2, 3, width) + 1
    x[1] *= eps**0.5  # small rows show where eps enters
    inputs = (x, draw(2, 3, width)) if is_gated else (x,)
    expected = _try(module, weights, inputs, torch.float32, torch.float32)
    if expected is None or expected.shape != x.shape:
        return None
    for norm in _forms(module, width, is_gated):
        actual = norm.compute(surekern.norm, inputs, weights.get("weight"), weights.get("bias"), eps)
        if torch.allclose(actual, expected.float(), atol=1e-4):
            results = {types: _try(module, weights, inputs, *types) for types in _MIXED_TYPES}
            casts = tuple(types for types, y in results.items() if y is not None and y.dtype == types[1])
            return replace(norm, casts=casts)
    return None


def _forms(module: Any, width: int, is_gated: bool) -> Iterator[Norm]:
    if not is_gated:
        for function in ("rms_norm", "layer_norm"):
            yield from (Norm(function, weight_offset=offset) for offset in (0.0, 1.0))
        return
    group_size = getattr(module, "group_size", None) or width // getattr(module, "n_groups", 1)
    if width % group_size == 0:
        yield from (Norm(_GATED, norm_first=first, group_size=group_size) for first in (False, True))


def _try(
    module: Any,
    weights: dict[str, torch.Tensor],
    inputs: tuple[torch.Tensor, ...],
    input_type: torch.dtype,
    weight_type: torch.dtype,
) -> torch.Tensor | None:
    trial: Any = object.__new__(original_of(type(module)))
    cast = {name: weight.to(weight_type) for name, weight in weights.items()}
    vars(trial).update(vars(module), _parameters=module._parameters | cast)
    result = attempt(type(trial).forward, trial, *(value.to(input_type, copy=True) for value in inputs))
    return result if isinstance(result, torch.Tensor) else None


FAMILY = Family(_examine)
