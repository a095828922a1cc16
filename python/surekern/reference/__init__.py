"""Each function again in plain float64 NumPy, short enough to read as its definition.

Arguments are NumPy arrays, or anything that `np.asarray` takes. Nothing is checked.
"""

from surekern.reference._conv1d import causal_conv1d, causal_conv1d_update
from surekern.reference._fmha import append_kv, attention, merge_attention, paged_attention, varlen_attention
from surekern.reference._norm import add_layer_norm, add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from surekern.reference._scan import (
    gated_delta_rule,
    gated_delta_update,
    selective_scan,
    selective_state_update,
)
from surekern.reference._topp import filtered_probs, sample

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "append_kv",
    "attention",
    "causal_conv1d",
    "causal_conv1d_update",
    "filtered_probs",
    "gated_delta_rule",
    "gated_delta_update",
    "gated_rms_norm",
    "layer_norm",
    "merge_attention",
    "paged_attention",
    "rms_norm",
    "sample",
    "selective_scan",
    "selective_state_update",
    "varlen_attention",
]
