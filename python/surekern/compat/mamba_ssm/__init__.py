"""The stand-in for the scans and the gated norm of mamba-ssm 2.3.2.post1."""

from surekern.compat.mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from surekern.compat.mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
from surekern.compat.mamba_ssm.ops.triton.selective_state_update import selective_state_update
from surekern.compat.mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

__version__ = "2.3.2.post1"
__all__ = ["mamba_chunk_scan_combined", "rmsnorm_fn", "selective_scan_fn", "selective_state_update"]
