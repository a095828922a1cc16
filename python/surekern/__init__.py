"""The kernels between a model's matrix multiplies, for any DLPack array, on the CPU and CUDA."""

from surekern import reference
from surekern._core import version as __version__
from surekern._runtime import get_cmake_dir, get_include, get_num_threads, info, set_num_threads
from surekern._streams import stream
from surekern.activation import gated_activation
from surekern.conv1d import causal_conv1d, causal_conv1d_update
from surekern.fmha import append_kv, attention, merge_attention, paged_attention, varlen_attention
from surekern.logits import process_logits, token_logprobs, top_logprobs
from surekern.norm import add_layer_norm, add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from surekern.rotary import rope
from surekern.sampler import Sampler
from surekern.scan import gated_delta_rule, gated_delta_update, selective_scan, selective_state_update
from surekern.topp import filtered_probs, sample, verify_draft

__all__ = [
    "Sampler",
    "__version__",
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
    "get_cmake_dir",
    "get_include",
    "get_num_threads",
    "info",
    "layer_norm",
    "merge_attention",
    "paged_attention",
    "process_logits",
    "reference",
    "rms_norm",
    "rope",
    "sample",
    "selective_scan",
    "selective_state_update",
    "set_num_threads",
    "stream",
    "token_logprobs",
    "top_logprobs",
    "varlen_attention",
    "verify_draft",
]


def __getattr__(name: str) -> object:
    # On first use, because they import PyTorch.
    if name in ("compat", "distributed", "nn", "transformers"):
        import importlib

        return importlib.import_module(f"surekern.{name}")
    raise AttributeError(f"module 'surekern' has no attribute {name!r}")
