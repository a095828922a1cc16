"""The causal convolutions of Mamba and its relatives.

Each such model's file defines `causal_conv1d_fn` and `causal_conv1d_update`, which its layers call, directly
or through a function that also keeps the cache.
"""

from functools import partial
from typing import Any

import torch

import surekern
from surekern._tensors import needs_gradient
from surekern._transformers.families import documents
from surekern._transformers.family import Family, Left, Served, has_parameters
from surekern._transformers.leaving import or_own, why_unknown, why_unserved

SERVED = Served("causal_conv1d")

_WIDEST = 8
_ACTIVATIONS = (None, "silu", "swish")
_PARAMETERS = {
    "causal_conv1d_fn": ["hidden_states", "weight", "bias", "activation"],
    "causal_conv1d_update": ["hidden_states", "conv_state", "weight", "bias", "activation"],
}


def _examine(module: torch.nn.Module, names: frozenset[str]) -> Served | Left | None:
    children = module.children()
    convs = [
        conv for conv in children if isinstance(conv, torch.nn.Conv1d) and conv.groups == conv.in_channels
    ]
    if not convs or names.isdisjoint(_PARAMETERS):
        return None
    if any(conv.kernel_size[0] > _WIDEST or conv.dilation != (1,) for conv in convs):
        return Left(f"its convolution is wider than {_WIDEST} or dilated")
    if not all(has_parameters(module, name, parameters) for name, parameters in _PARAMETERS.items()):
        return Left("its convolution functions have other parameters than transformers' own")
    return SERVED


def _why_left(x: torch.Tensor, weight: torch.Tensor, bias: Any, activation: Any) -> str | None:
    if activation not in _ACTIVATIONS:
        return f"its activation is {activation}"
    if weight.shape[-1] > _WIDEST:
        return f"it is wider than {_WIDEST}"
    return why_unserved(x, weight, bias)


def _convolve(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    *extra: Any,
    dilation: int = 1,
    **options: Any,
) -> Any:
    """The result, or why there is none."""
    x, options = hidden_states, documents.handed_down() | options
    if dilation != 1:
        return "it is dilated"
    known = (*documents.KEYWORDS, "is_causal")
    if reason := why_unknown(extra, options, known) or _why_left(x, weight, bias, activation):
        return reason
    numbers, (batch, _, length) = options.get("seq_idx"), x.shape
    if numbers is None and options.get("cu_seq_lens_q") is None:
        return surekern.causal_conv1d(x, weight, bias, activation=activation).to(x.dtype)
    if numbers is None or numbers.ndim != 2 or numbers.shape[0] != batch or numbers.shape[1] > length:
        return f"it needs a `seq_idx` with a number for each token; {documents.NOT_APART}"
    # A cache puts its past inputs, or zeros, before the tokens. They belong to the first document.
    past = numbers[:, :1].expand(-1, length - numbers.shape[1])
    offsets = documents.offsets_of(torch.cat([past, numbers], 1).to(x.device))
    tokens = x.transpose(1, 2).flatten(0, 1)
    y = surekern.causal_conv1d(tokens, weight, bias, activation=activation, cu_seqlens=offsets)
    return y.unflatten(0, (batch, length)).transpose(1, 2).to(x.dtype)


def _update(
    hidden_states: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    *extra: Any,
    **options: Any,
) -> Any:
    """The result, or why there is none."""
    if reason := why_unknown(extra, options, ()) or _why_left(conv_state, weight, bias, activation):
        return reason
    x = hidden_states.to(conv_state.dtype)
    if needs_gradient(hidden_states, conv_state, weight, bias):
        # An update in place has no gradient, and the backward pass needs the old state.
        y, state = surekern.causal_conv1d(
            x, weight, bias, activation=activation, state=conv_state.clone(), return_state=True
        )
        conv_state.copy_(state)
    else:
        y = surekern.causal_conv1d_update(x, conv_state, weight, bias, activation=activation)
    return y.to(hidden_states.dtype)


FAMILY = Family(
    _examine,
    {
        "causal_conv1d_fn": partial(or_own, "a convolution", _convolve),
        "causal_conv1d_update": partial(or_own, "a convolution", _update),
    },
)
