"""Norms, causal conv1d, state-space scans, sampling and attention for any DLPack array, on CPU and CUDA."""

from surekern import reference
from surekern._core import version as __version__
from surekern._runtime import get_cmake_dir, get_include, get_num_threads, info, set_num_threads
from surekern._streams import stream
from surekern.conv1d import causal_conv1d, causal_conv1d_update
from surekern.fmha import append_kv, attention, merge_attention, paged_attention, varlen_attention
from surekern.norm import add_layer_norm, add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from surekern.sampler import Sampler
from surekern.scan import gated_delta_rule, gated_delta_update, selective_scan, selective_state_update
from surekern.topp import filtered_probs, sample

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
    "reference",
    "rms_norm",
    "sample",
    "selective_scan",
    "selective_state_update",
    "set_num_threads",
    "stream",
    "varlen_attention",
]


def __getattr__(name: str) -> object:
    # On first use, because they import PyTorch.
    if name in ("distributed", "transformers"):
        import importlib

        return importlib.import_module(f"surekern.{name}")
    raise AttributeError(f"module 'surekern' has no attribute {name!r}")
