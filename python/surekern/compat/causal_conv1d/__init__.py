"""The stand-in for causal-conv1d 1.7.0."""

from surekern.compat.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update

__version__ = "1.7.0"
__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
