"""The arguments and results that flash-attn's functions share."""

from typing import Any

from torch import Tensor


def scoring(
    softmax_scale: Any, causal: bool, window_size: Any, softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    """As surekern's keywords."""
    left, right = (int(side) if isinstance(side, Tensor) else side for side in window_size)
    return {
        "scale": float(softmax_scale) if isinstance(softmax_scale, Tensor) else softmax_scale,
        "causal": causal,
        "window": None if left < 0 and right < 0 else (left, right),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": None if alibi_slopes is None else alibi_slopes.detach(),
    }


def heads_first(lse: Tensor) -> Tensor:
    return lse.mT.contiguous()
