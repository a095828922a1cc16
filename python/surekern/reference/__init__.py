"""Each function again in plain float64 NumPy, short enough to read as its definition.

Arguments are NumPy arrays, or anything that `np.asarray` takes. Nothing is checked.
"""

from surekern.reference._activation import gated_activation
from surekern.reference._conv1d import causal_conv1d, causal_conv1d_update
from surekern.reference._fmha import append_kv, attention, merge_attention, paged_attention, varlen_attention
from surekern.reference._logits import process_logits, token_logprobs, top_logprobs
from surekern.reference._norm import add_layer_norm, add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from surekern.reference._rope import rope
from surekern.reference._scan import (
    gated_delta_rule,
    gated_delta_update,
    selective_scan,
    selective_state_update,
)
from surekern.reference._topp import filtered_probs, sample, verify_draft

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "append_kv",
    "attention",
    "causal_conv1d",
    "causal_conv1d_update",
    "filtered_probs",
    "gated_activation",
    "gated_delta_rule",
    "gated_delta_update",
    "gated_rms_norm",
    "layer_norm",
    "merge_attention",
    "paged_attention",
    "process_logits",
    "rms_norm",
    "rope",
    "sample",
    "selective_scan",
    "selective_state_update",
    "token_logprobs",
    "top_logprobs",
    "varlen_attention",
    "verify_draft",
]
