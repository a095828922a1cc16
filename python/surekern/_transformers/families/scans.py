"""The scans of Mamba, Mamba-2, Gated DeltaNet and their hybrids.

Each such model's file defines a function for whole sequences and one for a step, which its layers call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.import_utils import is_tracing

import surekern
from surekern._documents import last_of_rows, scan_documents
from surekern._tensors import alike, needs_gradient
from surekern._transformers.families import documents
from surekern._transformers.family import Family, Left, Served, defined_beside, has_parameters
from surekern._transformers.leaving import or_own, why_unknown, why_unserved

_LARGEST = 256
_KNOWN = (*documents.KEYWORDS, "cu_seqlens", "is_causal")
_UPDATE = "state hidden_states dt A B C D dt_bias dt_softplus z"
_MAMBA1 = {
    "mamba_selective_scan": "hidden_states dt A B C D z delta_bias delta_softplus return_last_state",
    "mamba_selective_state_update": _UPDATE,
}
_MAMBA2 = {
    "mamba2_chunk_scan": "hidden_states dt A B C chunk_size D dt_bias initial_states dt_softplus dt_limit",
    "mamba2_selective_state_update": _UPDATE,
}
_DELTA = dict.fromkeys(
    ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"], "query key value g beta"
)
_KINDS = [(_MAMBA1, "selective_scan"), (_MAMBA2, "selective_scan"), (_DELTA, "gated_delta_rule")]


def _examine(module: torch.nn.Module, names: frozenset[str]) -> Served | Left | None:
    for functions, served in _KINDS:
        if names.isdisjoint(functions):
            continue
        if all(has_parameters(module, name, words.split()) for name, words in functions.items()):
            return Served(served)
        return Left("its scan functions have other parameters than transformers' own")
    if not (defined_beside(module, "mamba_selective_scan") or defined_beside(module, "Mamba2ForCausalLM")):
        return None
    if isinstance(module, PreTrainedModel):
        return documents.HandsDownMarks(None)
    return documents.CheckpointsMarks(None) if isinstance(module, GradientCheckpointingLayer) else None


def _why_left(
    extra: tuple[Any, ...], options: dict[str, Any], sizes: tuple[int, ...], *arrays: Any
) -> str | None:
    if reason := why_unknown(extra, options, _KNOWN) or why_unserved(*arrays):
        return reason
    return f"its state has over {_LARGEST} rows or columns" if max(sizes) > _LARGEST else None


def _scan(
    function: Callable[..., Any], tokens: dict[str, Any], state: Any, wants_state: bool, marks: dict[str, Any]
) -> Any:
    """The outputs and each row's last state, or why there are none. `tokens` are (batch, length, ...)."""
    first = next(iter(tokens.values()))
    batch, length = first.shape[:2]
    if state is not None:  # the cache may overwrite it before the backward pass
        state = state.to(torch.float32, copy=torch.is_grad_enabled())
    offsets, numbers = marks.get("cu_seqlens", marks.get("cu_seq_lens_q")), marks.get("seq_idx")
    if offsets is None and numbers is None:
        results = function(**tokens, state=state, return_state=wants_state)
        return results if wants_state else (results, None)
    if offsets is None or batch > 1:
        if numbers is None or numbers.shape != (batch, length):
            return f"it needs a `seq_idx` with a number for each token; {documents.NOT_APART}"
        if (wants_state or state is not None) and is_tracing(numbers):
            return f"with a cache it needs `cu_seq_lens_q` to count the documents; {documents.NOT_APART}"
        find = documents.exact_offsets_of if needs_gradient(*tokens.values()) else documents.offsets_of
        offsets = find(numbers, after_a_wait=True)
    offsets = offsets.to(first.device)
    y, states = scan_documents(function, tokens, offsets, state, wants_state)
    return y, last_of_rows(states, offsets, batch, length) if wants_state else None


def _mamba1(
    hidden_states: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any = None,
    z: Any = None,
    delta_bias: Any = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *extra: Any,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **options: Any,
) -> Any:
    """The result, or why there is none. Its arrays have time last."""
    options = documents.handed_down() | options
    if reason := _why_left(extra, options, A.shape[-1:], hidden_states, dt, A, B, C, D, z, delta_bias):
        return reason
    x, B, C, z = alike(hidden_states, B, C, z)
    tokens = {
        "x": x.mT[..., None],
        "dt": dt.mT,
        "B": B.mT[:, :, None],
        "C": C.mT[:, :, None],
        "gate": None if z is None else z.mT[..., None],
    }
    scan = partial(surekern.selective_scan, A=A, D=D, dt_bias=delta_bias, dt_softplus=delta_softplus)
    if isinstance(found := _scan(scan, tokens, None, return_last_state, options), str):
        return found
    y = found[0][..., 0].mT
    return (y, found[1][:, :, 0]) if return_last_state else y


def _mamba2(
    hidden_states: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    chunk_size: int,
    D: Any = None,
    dt_bias: Any = None,
    initial_states: Any = None,
    dt_softplus: bool = False,
    dt_limit: Any = (0.0, torch.inf),
    return_final_states: bool = False,
    *extra: Any,
    **options: Any,
) -> Any:
    """The result, or why there is none."""
    sizes, options = (hidden_states.shape[-1], B.shape[-1]), documents.handed_down() | options
    if reason := _why_left(extra, options, sizes, hidden_states, dt, A, B, C, D, dt_bias, initial_states):
        return reason
    x, B, C = alike(hidden_states, B, C)
    scan = partial(
        surekern.selective_scan, A=A, D=D, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=tuple(dt_limit)
    )
    found = _scan(scan, {"x": x, "dt": dt, "B": B, "C": C}, initial_states, return_final_states, options)
    return found if return_final_states or isinstance(found, str) else found[0]


def _update(
    state: Any,
    hidden_states: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    z: Any = None,
    *extra: Any,
    **options: Any,
) -> Any:
    """The result, or why there is none. Mamba-1's arrays have no axes for columns and groups."""
    is_mamba1 = state.ndim == 3
    sizes = state.shape[-1:] if is_mamba1 else state.shape[-2:]
    if reason := _why_left(extra, options, sizes, state, hidden_states, dt, A, B, C, D, dt_bias, z):
        return reason
    x, B, C, z = alike(hidden_states, B, C, z)
    if state.dtype not in (torch.float32, x.dtype):
        return f"its state is {state.dtype}, but its input {x.dtype}"
    if is_mamba1:
        x, state, B, C, z = (
            x[..., None],
            state[:, :, None],
            B[:, None],
            C[:, None],
            None if z is None else z[..., None],
        )
    else:
        repeated = [(dt, -1), (A, -1), (A, -2), *[(dt_bias, -1)] * (dt_bias is not None)]
        if any(array.stride(axis) != 0 and array.shape[axis] > 1 for array, axis in repeated):
            return "its steps or decays vary within a head"
        dt, A, dt_bias = dt[..., 0], A[:, 0, 0], None if dt_bias is None else dt_bias[:, 0]
    settings = {"A": A, "D": D, "dt_bias": dt_bias, "dt_softplus": dt_softplus}
    step = {"x": x, "dt": dt, "B": B, "C": C, "gate": z}
    if needs_gradient(state, x, dt, A, B, C, D, dt_bias, z):  # an update in place has none
        tokens = {name: None if array is None else array[:, None] for name, array in step.items()}
        y, new_state = _scan(partial(surekern.selective_scan, **settings), tokens, state, True, {})
        state.copy_(new_state)
    else:
        y = surekern.selective_state_update(state=state, **step, **settings)
    return y.reshape(hidden_states.shape).to(hidden_states.dtype)


def _delta_rule(
    query: Any,
    key: Any,
    value: Any,
    g: Any,
    beta: Any,
    *extra: Any,
    chunk_size: int = 64,
    initial_state: Any = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> Any:
    """The result, or why there is none."""
    if reason := _why_left(
        extra, options, (key.shape[-1], value.shape[-1]), query, key, value, g, beta, initial_state
    ):
        return reason
    if g.shape != beta.shape:
        return "its decays vary within a head"
    q, k, v = alike(query, key, value)
    scan = partial(surekern.gated_delta_rule, l2_norm=use_qk_l2norm_in_kernel)
    marks = {name: mark for name, mark in options.items() if mark is not None}
    found = _scan(
        scan, {"q": q, "k": k, "v": v, "g": g, "beta": beta}, initial_state, output_final_state, marks
    )
    return found if isinstance(found, str) else (found[0].to(query.dtype), found[1])


_OURS: dict[str, Callable[..., Any]] = {
    "mamba_selective_scan": _mamba1,
    "mamba_selective_state_update": _update,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_selective_state_update": _update,
    **dict.fromkeys(_DELTA, _delta_rule),
}


def _not_fused(*_: Any, **__: Any) -> None:
    """A layer that trains first asks for another library's kernel for all of it. None says there is none."""


FAMILY = Family(
    _examine,
    {name: partial(or_own, "a scan", ours) for name, ours in _OURS.items()}
    | dict.fromkeys(["mamba_inner_fn", "mamba2_split_conv1d_scan_combined"], _not_fused),
)
