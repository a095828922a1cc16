"""Masks that keep marked documents apart, even if the model has a cache.

transformers reads documents from `position_ids` only without a cache, and some models drop the other marks on
the way to their attention. So a call with marks gets the masks that it would get without its empty cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch

from surekern._transformers.families import documents
from surekern._transformers.family import Forward, Served

_IS_PACKED = "_surekern_is_packed"


@dataclass(frozen=True)
class MaskMaker(Served):
    def forward(self, rebound: Forward, own: Forward) -> Forward:
        @wraps(own)
        def forward(*args: Any, **kwargs: Any) -> Any:
            positions = kwargs.get("position_ids")
            is_packed = any(kwargs.get(name) is not None for name in documents.KEYWORDS)
            if is_packed and isinstance(positions, torch.Tensor):
                kwargs["position_ids"] = positions.clone()  # the caller's stays as it is
                setattr(kwargs["position_ids"], _IS_PACKED, True)
            return rebound(*args, **kwargs)

        return forward


def preprocess(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the function that finds a mask's sizes and documents."""
    found = own(*args, **kwargs)
    if len(args) < 5 or not getattr(args[4], _IS_PACKED, False):
        return found
    config, embeddings, padding, cache, *others = args
    *_, q_length, kv_length, q_offset, _ = found
    if padding is not None or cache is None or isinstance(q_offset, torch.Tensor):
        return found
    is_empty = q_offset == 0 and q_length == kv_length
    return own(config, embeddings, padding, None, *others, **kwargs) if is_empty else found
