"""flash-linear-attention's gated delta rule for decoding."""

from typing import Any

from torch import Tensor

from surekern.compat import _calls
from surekern.compat.fla.ops.gated_delta_rule import _shared

__all__ = ["fused_recurrent_gated_delta_rule"]

_NAME = "fused_recurrent_gated_delta_rule"


@_calls.in_given_types
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`surekern.gated_delta_rule`, which leaves `initial_state` as it is. It has gradients too."""
    values_first = kwargs.pop("transpose_state_layout", False) or state_v_first
    if kwargs:
        raise TypeError(f"{_NAME}: there is no argument {', '.join(kwargs)}")
    if gk is not None or gv is not None:
        raise _calls.unserved(_NAME, "gk" if gv is None else "gv", "a head has one decay")
    if beta is None:
        beta = v.new_ones(v.shape[:-1])
    if beta.ndim == v.ndim:
        raise _calls.unserved(_NAME, "a beta for each value", "a head has one beta")
    if use_gate_in_kernel:
        g = _shared.log_decays(_NAME, g, A_log, dt_bias)
    beta = _shared.strengths(_NAME, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    sequences = initial_state, output_final_state, values_first, cu_seqlens
    return _shared.delta_rule(
        _NAME, (q, k, v, g, beta), *sequences, scale=scale, l2_norm=use_qk_l2norm_in_kernel
    )
