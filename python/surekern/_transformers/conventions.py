"""What a model expects of its attention and mask functions. Each model has one file, which tells."""

import inspect
import re
import sys
from functools import cache

import torch
from transformers import PreTrainedModel

# No mask may mean a causal one, which the attention function has to supply.
AS_SDPA = "sdpa"
# The mask is additive, and says everything.
AS_EAGER = "eager"
# For a function that it does not know, the model computes something else, such as indices of sparse keys.
ONLY_ITS_OWN = "own"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def convention_of(file: str) -> str:
    """`file` is the name of the module that defines a model or its configuration."""
    return _find(file.replace(".configuration_", ".modeling_"))


@cache
def _find(file: str) -> str:
    try:
        source = inspect.getsource(sys.modules[file])
    except (KeyError, OSError, TypeError):
        return AS_SDPA
    comparisons = re.findall(r"_attn_implementation (==|!=|in|not in) [^\n]*\"sdpa\"", source)
    if {"in", "not in"} & {*comparisons}:
        return ONLY_ITS_OWN
    members = inspect.getmembers(sys.modules[file], inspect.isclass)
    models = [kind for _, kind in members if issubclass(kind, PreTrainedModel) and kind.__module__ == file]
    knows_sdpa = not models or any(kind._supports_sdpa or kind._supports_attention_backend for kind in models)
    return AS_SDPA if knows_sdpa and not comparisons else AS_EAGER
