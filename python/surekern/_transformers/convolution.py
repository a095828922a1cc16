"""The causal convolutions of Mamba and its relatives.

Each such model's file defines `causal_conv1d_fn` and `causal_conv1d_update`, which its layers call, directly
or through a function that also keeps the cache. Only the `kernels` package can replace them, and what
surrounds them changes between versions. So the two are wrapped in their file, and call surekern only within a
patched layer.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import surekern
from surekern._transformers.leaving import say_left, why_unserved

WHY_LEFT = "its convolution is wider than 8 or dilated, or another library has wrapped it"

_ACTIVATIONS = (None, "silu", "swish")
_PARAMETERS = {
    "causal_conv1d_fn": ["hidden_states", "weight", "bias", "activation"],
    "causal_conv1d_update": ["hidden_states", "conv_state", "weight", "bias", "activation"],
}
_wrapped_files: set[str] = set()


class _Layer(threading.local):
    is_patched = False


_layer = _Layer()


def mix(module: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    _wrap_functions(type(module).__module__)
    was_patched, _layer.is_patched = _layer.is_patched, True
    try:
        return type(module).forward(module, *arguments, **options)
    finally:
        _layer.is_patched = was_patched


FORWARDS = (mix,)


def is_candidate(module: torch.nn.Module) -> bool:
    file = type(module).__module__
    return bool(_convolutions(module)) and (file in _wrapped_files or _has_known_functions(file))


def find_forward(module: torch.nn.Module) -> tuple[str, Callable[..., Any]] | None:
    if any(conv.kernel_size[0] > 8 or conv.dilation != (1,) for conv in _convolutions(module)):
        return None
    _wrap_functions(type(module).__module__)
    return "causal_conv1d", partial(mix, module)


def _convolutions(module: torch.nn.Module) -> list[torch.nn.Conv1d]:
    children = module.children()
    return [
        conv for conv in children if isinstance(conv, torch.nn.Conv1d) and conv.groups == conv.in_channels
    ]


def _has_known_functions(file: str) -> bool:
    for name, parameters in _PARAMETERS.items():
        function = getattr(sys.modules.get(file), name, None)
        function = getattr(function, "forward", function)  # the `kernels` package makes modules of them
        if function is None or list(inspect.signature(function).parameters)[: len(parameters)] != parameters:
            return False
    return True


def _wrap_functions(file: str) -> None:
    if file not in _wrapped_files:
        _wrapped_files.add(file)
        replacements: tuple[Callable[..., Any], ...] = _convolve, _update
        for name, ours in zip(_PARAMETERS, replacements, strict=True):
            setattr(sys.modules[file], name, partial(_choose, ours, getattr(sys.modules[file], name)))


def _choose(ours: Callable[..., Any], theirs: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if _layer.is_patched:
        result = ours(*arguments, **options)
        if not isinstance(result, str):
            return result
        say_left("a convolution", result)
    return theirs(*arguments, **options)


def _why_left(x: torch.Tensor, activation: Any) -> str | None:
    return why_unserved(x) or (None if activation in _ACTIVATIONS else f"its activation is {activation}")


def _convolve(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **options: Any,
) -> Any:
    """The result, or why there is none."""
    if dilation != 1 or any(options.get(name) is not None for name in ("seq_idx", "cu_seqlens")):
        return "it is dilated, or its sequences are packed"
    if reason := _why_left(hidden_states, activation):
        return reason
    return surekern.causal_conv1d(hidden_states, weight, bias, activation=activation).to(hidden_states.dtype)


def _update(
    hidden_states: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """The result, or why there is none."""
    if reason := _why_left(conv_state, activation):
        return reason
    x, arrays = hidden_states.to(conv_state.dtype), (hidden_states, conv_state, weight, bias)
    if torch.is_grad_enabled() and any(array is not None and array.requires_grad for array in arrays):
        # An update in place has no gradient, and the backward pass needs the old state.
        y, state = surekern.causal_conv1d(
            x, weight, bias, activation=activation, state=conv_state.clone(), return_state=True
        )
        conv_state.copy_(state)
    else:
        y = surekern.causal_conv1d_update(x, conv_state, weight, bias, activation=activation)
    return y.to(hidden_states.dtype)
