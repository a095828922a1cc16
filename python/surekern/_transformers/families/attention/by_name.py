"""`attn_implementation="surekern"`, in transformers' registries of attention and mask functions.

The model then has no implementation of its own, so it gets the masks of one that it declares.
"""

import sys
from functools import cache
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from surekern._transformers.families.attention.calls import additive
from surekern._transformers.families.attention.masks import make_mask
from surekern._transformers.families.attention.serving import PLAIN_KEYWORDS, serve, wants_weights
from surekern._transformers.leaving import say_left, why_unknown
from surekern._transformers.rebinding import CallGraph, code_objects

IMPLEMENTATION = "surekern"

_AS_SDPA, _AS_EAGER, _ONLY_ITS_OWN, _NO_MODEL = "sdpa", "eager", "own", ""


def _make_mask(*args: Any, **options: Any) -> Any:
    own = sdpa_mask if _masks_as_sdpa(options.get("config")) else eager_mask
    return make_mask(own, *args, **options)


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    masks_as_sdpa = _masks_as_sdpa(getattr(module, "config", module))
    if masks_as_sdpa and _convention(type(module)) not in (_AS_SDPA, _NO_MODEL):
        _refuse("its layers and its configuration belong to models with different masks")
    file = _file_with_eager(type(module))
    # SDPA gives no weights, and drops a soft cap, sinks and whatever else it does not know.
    is_plain = masks_as_sdpa and not (
        wants_weights(module, options) or why_unknown((), options, PLAIN_KEYWORDS)
    )
    if not (file or masks_as_sdpa):
        _refuse("the model declares neither SDPA nor an `eager_attention_forward`")
    own = sdpa_attention_forward if is_plain or not file else sys.modules[file].eager_attention_forward

    result = serve(own, masks_as_sdpa, module, query, key, value, attention_mask, **options)
    if not isinstance(result, str):
        return result
    say_left("attention", result)
    if masks_as_sdpa and own is not sdpa_attention_forward:
        attention_mask = _as_eager(module, query, key, attention_mask, options.get("is_causal"))
    return own(module, query, key, value, attention_mask, **options)


def _as_eager(module: Any, query: Any, key: Any, mask: Any, is_causal: bool | None) -> Any:
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is None and causal and query.shape[2] > 1:
        mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()[None, None]
    return None if mask is None else additive(mask, query.dtype)


def _masks_as_sdpa(config: object) -> bool:
    convention = _convention(type(config))
    if convention == _ONLY_ITS_OWN:
        _refuse("the model works only with attention implementations that it knows")
    return bool(convention == _AS_SDPA)


def _refuse(reason: str) -> None:
    raise ValueError(
        f'attn_implementation="{IMPLEMENTATION}" cannot be used, because {reason}; '
        "use surekern.transformers.patch instead"
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _file_with_eager(kind: type) -> str:
    files = (base.__module__ for base in kind.__mro__)
    return next((file for file in files if hasattr(sys.modules.get(file), "eager_attention_forward")), "")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _convention(kind: type) -> str:
    """Of the model that a layer's or a configuration's class belongs to."""
    files = (base.__module__.replace(".configuration_", ".modeling_") for base in kind.__mro__[:-1])
    own_files = (file for file in files if file in sys.modules and file != PreTrainedModel.__module__)
    return next(filter(None, map(_convention_of_file, own_files)), _NO_MODEL)


@cache
def _convention_of_file(file: str) -> str:
    members = [each for each in vars(sys.modules[file]).values() if getattr(each, "__module__", None) == file]
    classes = [each for each in members if isinstance(each, type)]
    models = [kind for kind in classes if issubclass(kind, PreTrainedModel)]
    if not models:
        return _NO_MODEL
    # Code that compares the implementation's name with "sdpa" takes another branch for ours.
    graph = CallGraph()
    functions = graph.reach({kind: graph.methods(kind) for kind in classes})
    codes = [code for each in functions if each.__module__ == file for code in code_objects(each.__code__)]
    constants = [each for code in codes if "_attn_implementation" in code.co_names for each in code.co_consts]
    if any(isinstance(each, tuple | frozenset) and "sdpa" in each for each in constants):
        return _ONLY_ITS_OWN
    return _AS_SDPA if "sdpa" not in constants and all(kind._supports_sdpa for kind in models) else _AS_EAGER


AttentionInterface.register(IMPLEMENTATION, _attend)
# Without a mask function, transformers would pass no mask at all, padding or not.
AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)
