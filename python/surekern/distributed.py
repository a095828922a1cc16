"""Attention over a sequence that is split among the ranks of a `torch.distributed` group."""

from typing import Any

import torch

from surekern._distributed.attention import attend as _attend

__all__ = ["context_parallel_attention"]


def context_parallel_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: Any = None,
    causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    """This rank's slice of `attention` over the whole sequence, whose r-th equal slice is on rank r.

    Every rank of the group must make the same call, and later the same backward pass. No rank ever holds more
    than a few slices, and with `causal` all have the same work.

    Args:
        q: (batch, Lq, H, D), this rank's queries.
        k: (batch, Lk, Hk, D), where Hk divides H. With `causal`, Lk is Lq.
        v: (batch, Lk, Hk, Dv).
        group: a process group. By default, all the ranks.
        causal: a query sees no key after its own position in the whole sequence.
        scale: by default `D ** -0.5`.

    Examples:
        >>> o = surekern.distributed.context_parallel_attention(q, k, v, causal=True)
    """
    result: torch.Tensor = _attend(q, k, v, group, causal, scale)
    return result
