"""flash-attn's rotary embedding."""

import torch
from torch import Tensor

import surekern
from surekern._tensors import needs_gradient as _needs_gradient
from surekern.compat import _calls

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`surekern.rope` on one array, whose sequences start at the positions `seqlen_offsets`."""
    token_axes = ("batch", "length") if cu_seqlens is None else ("tokens",)
    _calls.check_shape("apply_rotary_emb", "x", x, *token_axes, "heads", "size")
    if isinstance(seqlen_offsets, Tensor):
        sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        _calls.check_shape("apply_rotary_emb", "seqlen_offsets", seqlen_offsets, sequences)

    positions = None
    if cu_seqlens is not None:
        positions = _packed_positions(len(x), cu_seqlens, seqlen_offsets)
    elif isinstance(seqlen_offsets, Tensor):
        positions = seqlen_offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    else:
        end = seqlen_offsets + x.shape[1]
        if seqlen_offsets < 0 or end > min(len(cos), len(sin)):
            raise ValueError(
                f"apply_rotary_emb: x has the positions from {seqlen_offsets} to {end - 1}, "
                f"but cos and sin have {len(cos)} and {len(sin)} rows"
            )
        cos, sin = cos[seqlen_offsets:end], sin[seqlen_offsets:end]
    # As in the original, the tables are constants.
    cos, sin, out = cos.detach(), sin.detach(), (x, None) if inplace and not _needs_gradient(x) else None
    turned: Tensor = surekern.rope(x, None, cos, sin, positions=positions, interleaved=interleaved, out=out)[
        0
    ]
    return _written_back(x, turned) if inplace and out is None else turned


def _written_back(x: Tensor, turned: Tensor) -> Tensor:
    try:
        return x.copy_(turned)
    except RuntimeError:
        # Autograd records no write into a leaf, or into a part of a split. The original does not ask it.
        x.data.copy_(turned.detach())
        return turned


def _packed_positions(count: int, cu_seqlens: Tensor, seqlen_offsets: int | Tensor) -> Tensor:
    tokens = torch.arange(count, device=cu_seqlens.device)
    sequences = torch.searchsorted(cu_seqlens[1:-1], tokens, right=True)
    return torch.where(tokens < cu_seqlens[-1], tokens + (seqlen_offsets - cu_seqlens[:-1])[sequences], 0)


apply_rotary_emb_func = apply_rotary_emb
