"""Documents that are packed end to end. Offsets count through all rows of a batch."""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from transformers.utils.import_utils import is_tracing

from surekern._transformers.family import Forward, Served
from surekern._transformers.leaving import say_left

# The keywords by which transformers says where documents begin.
KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
NOT_APART = "that code may not keep packed documents apart"

_marks: ContextVar[dict[str, Any] | None] = ContextVar("marks", default=None)


@dataclass(frozen=True)
class HandsDownMarks(Served):
    """For a model that takes the marks, but may drop them on the way to its layers, as the Mambas do."""

    def forward(self, rebound: Forward, own: Forward) -> Forward:
        def with_marks(marks: dict[str, Any], model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if model.training:  # a checkpoint would compute its layers again, without them
                say_left("its scans", f"it is training; {NOT_APART}")
                return rebound(model, *args, **kwargs)
            token = _marks.set(marks)
            try:
                return rebound(model, *args, **kwargs)
            finally:
                _marks.reset(token)

        uncompiled = torch.compiler.disable(with_marks)

        @wraps(rebound)
        def forward(*args: Any, **kwargs: Any) -> Any:
            marks = {name: kwargs[name] for name in KEYWORDS if kwargs.get(name) is not None}
            return uncompiled(marks, *args, **kwargs) if marks else rebound(*args, **kwargs)

        return forward


def handed_down() -> dict[str, Any]:
    return {} if torch.compiler.is_compiling() else _marks.get() or {}


def is_free_to_read(array: torch.Tensor, after_a_wait: bool = False) -> bool:
    """Whether its values can be had without making the host wait where the model itself does not."""
    return not is_tracing(array) and not array.is_meta and (array.is_cpu or after_a_wait)


def offsets_of(numbers: torch.Tensor, after_a_wait: bool = False) -> torch.Tensor:
    """From each token's document number, (batch, length)."""
    begins = torch.nn.functional.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0), value=True).flatten()
    if is_free_to_read(begins, after_a_wait):
        return torch.nn.functional.pad(begins.nonzero()[:, 0], (0, 1), value=begins.shape[0])
    # There are at most as many documents as tokens. The spare ones are empty.
    every = torch.arange(begins.shape[0] + 1, device=begins.device)
    return torch.searchsorted(begins.cumsum(0), every, right=True)


def numbers_of(offsets: torch.Tensor, batch: int, length: int) -> torch.Tensor:
    """The reverse of `offsets_of`."""
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, length)
    return torch.searchsorted(offsets, tokens, right=True)
