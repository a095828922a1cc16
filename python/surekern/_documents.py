"""Documents that are packed into the rows of a batch, in PyTorch. Offsets count through all the rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


def changes(numbers: torch.Tensor, at_first: bool) -> torch.Tensor:
    """From each token's document number, (batch, length): whether it differs from the one before."""
    return functional.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0), value=at_first)[:, : numbers.shape[1]]


def _begins(numbers: torch.Tensor) -> torch.Tensor:
    return changes(numbers, at_first=True).flatten()


def counted_offsets(numbers: torch.Tensor) -> torch.Tensor:
    """From each token's document number, (batch, length). The host waits for their count."""
    return functional.pad(_begins(numbers), (0, 1), value=True).nonzero()[:, 0]


def padded_offsets(numbers: torch.Tensor) -> torch.Tensor:
    """The same without a wait, for as many documents as there are tokens. The spare ones are empty."""
    every = torch.arange(numbers.numel() + 1, device=numbers.device)
    return torch.searchsorted(_begins(numbers).cumsum(0), every, right=True, out_int32=True)


def scan_documents(
    scan: Callable[..., Any], tokens: dict[str, Any], offsets: torch.Tensor, state: Any, wants_states: bool
) -> tuple[torch.Tensor, Any]:
    """The outputs, and each document's last state or None.

    `tokens` are (batch, length, ...). A row's first document continues that row of `state`.
    """
    batch, length = next(iter(tokens.values())).shape[:2]
    packed = {name: None if array is None else array.flatten(0, 1) for name, array in tokens.items()}
    if state is not None:
        starts = offsets[:-1]
        packed |= {"state": state[(starts // length).clamp(max=batch - 1)], "has_state": starts % length == 0}
    results = scan(**packed, cu_seqlens=offsets, return_state=wants_states)
    y, states = results if wants_states else (results, None)
    return y.unflatten(0, (batch, length)), states


def last_of_rows(states: torch.Tensor, offsets: torch.Tensor, batch: int, length: int) -> torch.Tensor:
    """From a state for each document, that of each row's last."""
    ends = torch.arange(1, batch + 1, device=offsets.device) * length
    return states[torch.searchsorted(offsets[1:-1], ends)]
