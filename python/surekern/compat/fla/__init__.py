"""The stand-in for the gated delta rule of flash-linear-attention 0.6.2."""

from surekern.compat.fla.ops import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

__version__ = "0.6.2"
__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]
