"""Documents that are packed end to end. Offsets count through all rows of a batch."""

import torch
from transformers.utils.import_utils import is_tracing

# The keywords by which transformers says where documents begin.
KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
NOT_APART = "that code may not keep packed documents apart"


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
