"""flash-linear-attention's gated delta rule for whole sequences."""

from typing import Any

from torch import Tensor

from surekern.compat import _calls
from surekern.compat.fla.ops.gated_delta_rule import _shared

__all__ = ["chunk_gated_delta_rule"]

_NAME = "chunk_gated_delta_rule"


@_calls.in_given_types
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`surekern.gated_delta_rule`. It also takes `use_gate_in_kernel`, `A_log` and `dt_bias` by keyword."""
    if cp_context is not None:
        raise _calls.unserved(_NAME, "cp_context", "a scan runs on one device")
    if return_intermediate_states:
        raise _calls.unserved(_NAME, "return_intermediate_states", "no kernel stores them")
    if kwargs.get("head_first"):
        raise _calls.unserved(_NAME, "head_first", "the original no longer does; transpose the arrays")
    if kwargs.get("use_gate_in_kernel"):
        g = _shared.log_decays(_NAME, g, kwargs.get("A_log"), kwargs.get("dt_bias"))
    beta = _shared.strengths(_NAME, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    values_first = state_v_first or kwargs.get("transpose_state_layout", False)
    sequences = initial_state, output_final_state, values_first, cu_seqlens
    return _shared.delta_rule(
        _NAME, (q, k, v, g, beta), *sequences, scale=scale, l2_norm=use_qk_l2norm_in_kernel
    )
