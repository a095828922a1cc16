"""How transformers marks documents that are packed end to end."""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from transformers.utils.import_utils import is_tracing

from surekern._documents import counted_offsets, padded_offsets
from surekern._transformers.family import Forward, Served

# The keywords by which transformers says where documents begin.
KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
NOT_APART = "that code may not keep packed documents apart"

_CHECKPOINT = "_gradient_checkpointing_func"


class _Handed(NamedTuple):
    marks: dict[str, Any]
    # Gradients are being recorded, so whatever runs without them will run again.
    records: bool


_handed: ContextVar[_Handed | None] = ContextVar("marks", default=None)


def _call_with(handed: _Handed, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    token = _handed.set(handed)
    try:
        return function(*args, **kwargs)
    finally:
        _handed.reset(token)


@dataclass(frozen=True)
class HandsDownMarks(Served):
    """For a model that takes the marks, but may drop them on the way to its layers, as the Mambas do."""

    def forward(self, rebound: Forward, own: Forward) -> Forward:
        uncompiled = torch.compiler.disable(_call_with)

        @wraps(rebound)
        def forward(*args: Any, **kwargs: Any) -> Any:
            marks = {name: kwargs[name] for name in KEYWORDS if kwargs.get(name) is not None}
            if not marks:
                return rebound(*args, **kwargs)
            return uncompiled(_Handed(marks, torch.is_grad_enabled()), rebound, *args, **kwargs)

        return forward


@dataclass(frozen=True)
class CheckpointsMarks(Served):
    """For such a model's layer. Its checkpoint runs it again after the model's call, and needs them then."""

    def attributes(self) -> dict[str, Any]:
        return {_CHECKPOINT: property(_checkpoint_of, _set_checkpoint)}


def _checkpoint_of(layer: torch.nn.Module) -> Any:
    if _CHECKPOINT not in layer.__dict__:
        raise AttributeError(_CHECKPOINT)
    checkpoint, marks = layer.__dict__[_CHECKPOINT], handed_down()
    if not marks:
        return checkpoint
    return lambda function, *args, **kwargs: checkpoint(
        partial(_call_with, _Handed(marks, False), function), *args, **kwargs
    )


def _set_checkpoint(layer: torch.nn.Module, checkpoint: Forward) -> None:
    layer.__dict__[_CHECKPOINT] = checkpoint


def handed_down() -> dict[str, Any]:
    if torch.compiler.is_compiling() or (handed := _handed.get()) is None:
        return {}
    if handed.records and not torch.is_grad_enabled():
        raise NotImplementedError(
            "surekern cannot keep packed documents apart in a layer that stops recording gradients, "
            "as under another library's reentrant checkpoint; use model.gradient_checkpointing_enable()"
        )
    return handed.marks


def is_free_to_read(array: torch.Tensor, after_a_wait: bool = False) -> bool:
    """Whether its values can be had without making the host wait where the model itself does not."""
    return not is_tracing(array) and not array.is_meta and (array.is_cpu or after_a_wait)


def offsets_of(numbers: torch.Tensor, after_a_wait: bool = False) -> torch.Tensor:
    """From each token's document number, (batch, length)."""
    if is_free_to_read(numbers, after_a_wait):
        return counted_offsets(numbers)
    return padded_offsets(numbers)


# The backward pass of a scan takes scratch memory for each spare document.
exact_offsets_of = torch.compiler.disable(offsets_of)


def numbers_of(offsets: torch.Tensor, batch: int, length: int) -> torch.Tensor:
    """The reverse of `offsets_of`."""
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, length)
    return torch.searchsorted(offsets, tokens, right=True)
