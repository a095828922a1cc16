"""Understanding one call of a model's attention function."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import output_capturing

from surekern._transformers.families import documents
from surekern._transformers.families.attention import calls
from surekern._transformers.families.attention.layout import Layout
from surekern._transformers.families.attention.trial import (
    GROUPED,
    MASK,
    MODULE_SINKS,
    TRAINING,
    score_of,
    terms_applied,
)
from surekern._transformers.families.batching import rehearsal, steps
from surekern._transformers.families.batching.caches import ServedCache
from surekern._transformers.leaving import why_unknown, why_unserved
from surekern._transformers.notes import noted

WEIGHTS_WANTED = "its weights are asked for"

_LARGEST_HEAD = 576
_PARAMETERS = ("module", "query", "key", "value", "attention_mask")
# The mask says what `sliding_window` does, and surekern is always deterministic.
PLAIN_KEYWORDS = (
    *documents.KEYWORDS,
    *("dropout", "scaling", "is_causal", "position_bias", "sliding_window", "deterministic"),
)
_KEYWORDS = (*PLAIN_KEYWORDS, "softcap", "s_aux")
# What no mask means. SDPA's causality is aligned top left, and off for a single query.
_TOP_LEFT, _UNMASKED = Layout(causal=True), Layout(causal=False)


def serve(own: Callable[..., Any], masks_as_sdpa: bool, /, *args: Any, **options: Any) -> Any:
    """What `own` gives, less the weights; or why that cannot be done.

    It takes (batch, heads, length, size) and returns (batch, length, heads, size). To SDPA a mask may be
    boolean, and none may mean a causal one. To any other function it is additive, and says everything.
    """
    options = {name: each for name, each in options.items() if each is not None}
    listener = options.get(rehearsal.KEYWORD)
    if listener is not None:
        if not isinstance(listener, rehearsal.Rehearsal):
            return serve_batch(*args, **options)
        options = listener.own_options(options)
    for name, each in zip(_PARAMETERS, args, strict=False):
        options[name] = each
    module, query, key, value, mask = [options.pop(name, None) for name in _PARAMETERS]
    is_packed = any(name in options for name in documents.KEYWORDS)
    out = why_unknown(args[len(_PARAMETERS) :], options, _KEYWORDS) or _why_arrays_left(query, key, value)
    out = out or _serve(own, masks_as_sdpa, is_packed, module, query, key, value, mask, options, listener)
    if not isinstance(out, str):
        return out, None
    if listener is not None:
        listener.reasons.append(out)
    return f"{out}; {documents.NOT_APART}" if is_packed else out


def serve_batch(*args: Any, **options: Any) -> Any:
    """As `serve`, in a step of continuous batching."""
    cache = options.get("cache")
    if not isinstance(cache, ServedCache):
        return "its continuous batching is transformers' own"
    options.update(zip(_PARAMETERS, args, strict=False))
    module, query, key, value = [options.pop(name) for name in _PARAMETERS[:4]]
    return steps.attend(cache, module, query, key, value, options), None


def _serve(
    own: Callable[..., Any],
    masks_as_sdpa: bool,
    is_packed: bool,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    options: dict[str, Any],
    listener: rehearsal.Rehearsal | None,
) -> Any:
    if not options.get("dropout"):
        options.pop("dropout", None)
    is_causal, is_sdpa = options.pop("is_causal", None), own is sdpa_attention_forward
    if options.get("output_attentions") if is_sdpa else wants_weights(module, options):
        return WEIGHTS_WANTED
    (batch, heads, length, _), (_, key_heads, key_length, _) = query.shape, key.shape
    if not is_sdpa and getattr(module, "sinks", None) is not None:
        options[MODULE_SINKS] = module.sinks
    given = [name for name, each in options.items() if each is not False]
    given += [MASK] if masks_as_sdpa or mask is not None else []
    given += [GROUPED] if key_heads != heads else []
    given += [TRAINING] if "dropout" in options and getattr(module, "training", False) else []
    names = terms_applied(own, tuple(given))
    if names is None:
        return "the model's attention function computes something else"
    terms = {name: options.get(name, mask) for name in names}
    mask, bias, score = terms.get(MASK), terms.get("position_bias"), score_of(terms)
    sinks = score["sinks"]
    if reason := _why_terms_left((batch, heads, length, key_length), mask, bias, sinks, masks_as_sdpa):
        return reason

    if mask is not None:
        layout = noted(mask, Layout) if mask.shape == (batch, 1, length, key_length) else None
    elif (
        masks_as_sdpa
        and length > 1
        and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    ):
        layout = _TOP_LEFT
    else:
        layout = _UNMASKED
    if listener is not None:
        listener.note(module, (query, key, value), names, layout)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    score["dropout"] = terms.get("dropout", 0.0)
    if not is_packed:
        return calls.attend(q, k, v, mask, bias, layout, score)
    if not _are_its_documents(module, length, layout, options):
        return "its `cu_seq_lens_q` or `seq_idx` may be meant for other tokens"
    return calls.attend_to_documents(q, k, v, mask, bias, layout, score, options)


def wants_weights(module: Any, options: dict[str, Any]) -> bool:
    """Most models do not tell their layers, but collect the weights by hooks."""
    in_config = getattr(getattr(module, "config", None), "output_attentions", False)
    if options.get("output_attentions", in_config):
        return True
    collector = output_capturing._active_collector
    if torch.compiler.is_compiling() and not collector.compiling:
        # A layer is compiled by itself, and a look would break its graph, as a collecting hook does anyway.
        hooks = getattr(module, "_forward_hooks", {}).values()
        if not any(getattr(hook, "__module__", None) == output_capturing.__name__ for hook in hooks):
            return False
    return any("attention" in name for name in collector.get() or ())


def _why_arrays_left(query: Any, key: Any, value: Any) -> str | None:
    if query is None or key is None or value is None:
        return "it is not given queries, keys and values"
    if reason := why_unserved(query, key, value):
        return reason
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4 or q[0] != k[0] or k[0] != v[0] or k[1] != v[1] or q[1] % k[1]:
        return "its arrays are broadcast"
    if q[3] > _LARGEST_HEAD or v[3] > _LARGEST_HEAD:
        return f"its heads are larger than {_LARGEST_HEAD}"
    is_mixed = not query.dtype == key.dtype == value.dtype
    if is_mixed and not torch.is_autocast_enabled(query.device.type):
        return "its arrays differ in type"
    return None


def _why_terms_left(scores: tuple[int, ...], mask: Any, bias: Any, sinks: Any, masks_as_sdpa: bool) -> Any:
    is_boolean = getattr(mask, "dtype", None) == torch.bool
    if is_boolean and not masks_as_sdpa:
        return "its mask is boolean, which the model's attention function does not take as one"
    if reason := why_unserved(None if is_boolean else mask, bias, sinks):
        return reason
    if sinks is not None and sinks.shape != scores[1:2]:
        return "its sinks are not one a head"
    for term in (mask, bias):
        if term is None:
            continue
        sizes = zip(term.shape[::-1], scores[::-1], strict=False)
        if term.ndim > 4 or any(size != 1 and size != full for size, full in sizes):
            return "its mask or position bias does not fit its scores"
    return None


def _are_its_documents(module: Any, length: int, layout: Layout | None, options: dict[str, Any]) -> bool:
    """A model may hand the text's keywords to an encoder of images or sounds as well."""
    if getattr(module, "is_causal", False) or (layout is not None and layout.causal):
        return True
    return any(options[name].shape[-1] == length for name in ("position_ids", "seq_idx") if name in options)
