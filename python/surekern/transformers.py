"""Running Hugging Face transformers models on surekern's kernels.

Importing this module registers `attn_implementation="surekern"`. `patch` also swaps the norms.
"""

import copy
import inspect
import warnings
from functools import partial
from typing import Any

import surekern
from surekern._extras import require_extra as _require_extra

_require_extra("transformers", "surekern.transformers")

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

__all__ = ["patch"]

_IMPLEMENTATION = "surekern"


def patch(model: torch.nn.Module) -> dict[str, str]:
    """Make `model` use surekern for the norms and the attention that it recognises, in place.

    Parameters, hooks and the state dict stay as they are. Returns the name of each module that changed,
    with the surekern function that it now calls. What surekern cannot do exactly is left alone, with a
    warning.

    >>> surekern.transformers.patch(model)["model.norm"]
    'rms_norm'
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"patch: model is of type {type(model).__name__}, but must be a torch.nn.Module")
    return {**_patch_norms(model), **_patch_attention(model)}


def _patch_norms(model: torch.nn.Module) -> dict[str, str]:
    replaced, unrecognised = {}, set()
    for name, module in model.named_modules():
        if not type(module).__name__.endswith(("RMSNorm", "LayerNorm")):
            continue
        # Another library's wrapper, or ours from an earlier call.
        own_forward = vars(module).get("forward")
        if getattr(own_forward, "func", None) is _normalise:
            continue
        form = None if own_forward else _find_norm_form(module)
        if form is None:
            unrecognised.add(type(module).__name__)
            continue
        module.forward = partial(_normalise, module, *form)
        replaced[name] = form[0]
    if unrecognised:
        _warn(f"left {', '.join(sorted(unrecognised))} alone: it is no plain RMSNorm or LayerNorm")
    return replaced


def _normalise(module: Any, function: str, eps: float, weight_offset: float, x: torch.Tensor) -> Any:
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    return getattr(surekern, function)(x, weight, bias, eps=eps, weight_offset=weight_offset)


def _find_norm_form(module: Any) -> tuple[str, float, float] | None:
    """The function, eps and weight offset that do what the module does.

    Every model defines a norm class of its own, so a copy is tried on a few rows rather than trusted by name.
    """
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    parameters = dict(module.named_parameters())
    shapes = {tuple(parameter.shape) for parameter in parameters.values()}
    shapes = shapes or {tuple(getattr(module, "normalized_shape", (16,)))}
    if (
        not isinstance(eps, float)
        or len(inspect.signature(module.forward).parameters) != 1
        or not parameters.keys() <= {"weight", "bias"}
        or [len(shape) for shape in shapes] != [1]
    ):
        return None

    (width,) = shapes.pop()
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    trial = copy.copy(module)
    trial._parameters = {**module._parameters, **{name: draw(width) for name in parameters}}
    # The small rows show where eps enters.
    x = (draw(2, 3, width) + 1) * torch.tensor([1, eps**0.5], dtype=torch.float32, device="cpu")[
        :, None, None
    ]
    try:
        expected = trial.forward(x)
    except Exception:  # whatever a foreign module raises for these rows, it is not a norm over the last axis
        return None
    for form in [(function, eps, offset) for function in ("rms_norm", "layer_norm") for offset in (0.0, 1.0)]:
        actual = _normalise(trial, *form, x)
        if getattr(expected, "shape", None) == x.shape and torch.allclose(
            actual, expected.float(), atol=1e-4
        ):
            return form
    return None


def _patch_attention(model: torch.nn.Module) -> dict[str, str]:
    def ours() -> dict[str, str]:
        return {
            name: "attention"
            for name, module in model.named_modules()
            if type(module).__name__.endswith("Attention")
            and getattr(getattr(module, "config", None), "_attn_implementation", None) == _IMPLEMENTATION
        }

    before = ours()
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.set_attn_implementation(_IMPLEMENTATION)
    return {name: function for name, function in ours().items() if name not in before}


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (batch, heads, length, size), and returns (batch, length, heads, size)."""
    if dropout:
        raise NotImplementedError(
            "surekern's attention has no dropout; "
            'call model.eval(), or model.set_attn_implementation("eager")'
        )
    # Without a mask, transformers means SDPA's causality: aligned top left, and off for a single query.
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal and attention_mask is None and query.shape[2] > 1)
    mask = attention_mask
    if position_bias is not None:
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf)
        mask = position_bias if mask is None else position_bias + mask
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    extras: dict[str, Any] = {"softcap": options.get("softcap"), "sinks": options.get("s_aux")}
    return surekern.attention(q, k, v, mask=mask, causal=causal, q_offset=0, scale=scaling, **extras), None


def _warn(message: str) -> None:
    warnings.warn(f"surekern.transformers.patch {message}", stacklevel=4)


AttentionInterface.register(_IMPLEMENTATION, _attend)
# Without a mask function, transformers would pass no mask at all, padding or not.
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
