"""What a mask says, in the terms of `surekern.attention`."""

from typing import Any, NamedTuple

import torch


class Layout(NamedTuple):
    causal: bool
    window: tuple[int, int] | None = None
    q_offset: Any = 0
    kv_starts: torch.Tensor | None = None
    kv_lens: torch.Tensor | None = None
    keys: torch.Tensor | None = None
    """(batch, 1, 1, keys), for padding that has holes, or that cannot be checked for them."""
    is_packed: bool = False
    offsets: torch.Tensor | None = None
    """Those of the packed documents, if they could be read."""

    def is_padded(self) -> bool:
        return not (self.kv_starts is None and self.kv_lens is None and self.keys is None)
