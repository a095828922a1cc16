"""`attn_implementation="surekern"`, in transformers' registries of attention and mask functions."""

import sys
import warnings
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

import surekern
from surekern._transformers.conventions import AS_SDPA, ONLY_ITS_OWN, convention_of
from surekern._transformers.leaving import say_left, why_unserved

_IMPLEMENTATION = "surekern"
_LARGEST_HEAD = 512
_WHY_LEFT = "the model works only with attention implementations that it knows"


def switch(model: torch.nn.Module) -> dict[str, str]:
    """Returns the layers that changed."""
    layers = {name: each for name, each in model.named_modules() if type(each).__name__.endswith("Attention")}
    others = {name: layer for name, layer in layers.items() if not _is_ours(layer)}
    if any(convention_of(type(layer).__module__) == ONLY_ITS_OWN for layer in others.values()):
        warnings.warn(f"surekern.transformers.patch left the attention alone: {_WHY_LEFT}", stacklevel=3)
        return {}
    for module in model.modules() if others else ():
        if isinstance(module, PreTrainedModel):
            module.set_attn_implementation(_IMPLEMENTATION)
    return {name: "attention" for name, layer in others.items() if _is_ours(layer)}


def _is_ours(layer: torch.nn.Module) -> bool:
    return getattr(getattr(layer, "config", None), "_attn_implementation", None) == _IMPLEMENTATION


def _follows_sdpa(owner: object) -> bool:
    convention = convention_of(type(owner).__module__)
    if convention == ONLY_ITS_OWN:
        raise ValueError(f'attn_implementation="{_IMPLEMENTATION}" cannot be used, because {_WHY_LEFT}')
    return bool(convention == AS_SDPA)


def _make_mask(*arguments: Any, **options: Any) -> Any:
    make: Any = sdpa_mask if _follows_sdpa(options.get("config")) else eager_mask
    return make(*arguments, **options)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> Any:
    """Takes (batch, heads, length, size). Returns (batch, length, heads, size), and the weights or None."""
    # SDPA's causality is aligned top left, and off for a single query.
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(_follows_sdpa(module) and causal and attention_mask is None and query.shape[2] > 1)
    mask, bias = attention_mask, options.get("position_bias")
    if bias is not None:
        mask = bias if mask is None else bias + _additive(mask, bias.dtype)
    if reason := _why_left(query, value, mask, dropout, options):
        say_left("attention", reason)
        options |= {"dropout": dropout, "scaling": scaling, "is_causal": causal}
        return _attend_as_unpatched(module, query, key, value, attention_mask, options)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    extras: dict[str, Any] = {"softcap": options.get("softcap"), "sinks": options.get("s_aux")}
    offset = 0 if causal else None  # the quickest decoding is for the default
    return surekern.attention(
        q, k, v, mask=mask, causal=causal, q_offset=offset, scale=scaling, **extras
    ), None


def _why_left(
    query: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    options: dict[str, Any],
) -> str | None:
    if dropout:
        return "it has dropout; set the model's attention dropout to 0 to train on surekern's attention"
    if options.get("output_attentions"):
        return "its weights are asked for"
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        return "its mask or position bias needs a gradient"
    if max(query.shape[-1], value.shape[-1]) > _LARGEST_HEAD:
        return f"its heads are larger than {_LARGEST_HEAD}"
    return why_unserved(query)


def _attend_as_unpatched(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    options: dict[str, Any],
) -> Any:
    needs_eager = (
        options.get("output_attentions") or options.get("softcap") or options.get("s_aux") is not None
    )
    if not needs_eager:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if options.pop("is_causal"):
        mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()[None, None]
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, query, key, value, None if mask is None else _additive(mask, query.dtype), **options)


def _additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Finite, as transformers' own, so that a padded query's softmax is not NaN."""
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


AttentionInterface.register(_IMPLEMENTATION, _attend)
# Without a mask function, transformers would pass no mask at all, padding or not.
AttentionMaskInterface.register(_IMPLEMENTATION, _make_mask)
