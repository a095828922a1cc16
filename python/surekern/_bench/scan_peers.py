"""The scans' peers, which take the inputs of `scan.KINDS`."""

import importlib
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional

from surekern._bench.workload import Contender, installed

CHUNK = 128


def of_scan(name: str, device: torch.device) -> dict[str, Contender]:
    if device.type == "cpu":
        fallbacks: dict[str, Contender] = {
            "Mamba-2": _their_mamba2,
            "Mamba-1": _their_mamba1,
            "delta rule": _their_delta_rule,
        }
        return {"transformers": fallbacks[name]} if find_spec("transformers") else {}
    if name == "Mamba-2":
        return installed("mamba_ssm", device, _mamba_ssm_scan)
    return installed("fla", device, _fla_scan) if name == "delta rule" else {}


def of_time_last(device: torch.device) -> dict[str, Contender]:
    """Of Mamba-1. Unlike mamba-ssm's other kernels, this one is a compiled extension."""
    return installed("mamba_ssm", device, _mamba_ssm_narrow_scan) if find_spec("selective_scan_cuda") else {}


def of_update(name: str, device: torch.device) -> dict[str, Contender]:
    is_delta = name == "delta rule"
    peers: dict[str, Contender] = {"eager": _delta_step if is_delta else _selective_step}
    if device.type == "cpu" and find_spec("transformers"):
        peers["transformers"] = _their_delta_step if is_delta else _their_selective_step
    if is_delta:
        return peers | installed("fla", device, _fla_step)
    return peers | installed("mamba_ssm", device, _mamba_ssm_step)


def chunked_mamba2(x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any) -> Any:
    """As matrix products, for one group."""
    steps = functional.softplus(dt + dt_bias).unflatten(1, (-1, CHUNK))
    B, C = (array[:, :, 0].unflatten(1, (-1, CHUNK)).float() for array in (B, C))
    added, sums = x.unflatten(1, (-1, CHUNK)) * steps[..., None], (steps * A).cumsum(2)
    decays = (sums.mT[..., None] - sums.mT[..., None, :]).tril().exp().tril()
    y = torch.einsum("bchts,bcshp->bcthp", decays * (C @ B.mT)[:, :, None], added)
    states = torch.einsum("bcsn,bcshp->bchpn", B, added * (sums[:, :, -1:] - sums).exp()[..., None])
    for chunk in range(1, states.shape[1]):
        y[:, chunk] += (
            torch.einsum("btn,bhpn->bthp", C[:, chunk], states[:, chunk - 1])
            * sums[:, chunk, ..., None].exp()
        )
        states[:, chunk] += sums[:, chunk, -1, :, None, None].exp() * states[:, chunk - 1]
    return (y.flatten(1, 2) + D[:, None] * x).to(x.dtype)


def _for_each_head(grouped: torch.Tensor, heads: int) -> torch.Tensor:
    return (
        grouped if grouped.shape[2] in (1, heads) else grouped.repeat_interleave(heads // grouped.shape[2], 2)
    )


def _selective_step(x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any, *rest: Any) -> Any:
    *gate, state = rest
    step = functional.softplus(dt + dt_bias)[:, 0, :, None, None]
    B, C = (_for_each_head(array, x.shape[2])[:, 0, :, None].float() for array in (B, C))
    state.mul_((step * A.view(len(A), 1, -1)).exp()).addcmul_(step * x[:, 0, ..., None], B)
    y = (state @ C.mT)[:, None, ..., 0] + D[:, None] * x
    return (y * functional.silu(gate[0]) if gate else y).to(x.dtype)


def _delta_step(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> Any:
    q, k = (
        functional.normalize(_for_each_head(array, v.shape[2]).transpose(1, 2).float(), dim=-1)
        for array in (q, k)
    )
    state.mul_(g.mT[..., None].exp())
    state.addcmul_(k.mT, beta.mT[..., None] * (v.transpose(1, 2) - k @ state))
    return (q @ state * q.shape[-1] ** -0.5).transpose(1, 2).to(v.dtype)


def _from(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _their_mamba2(x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any) -> Any:
    scan = _from("transformers.models.mamba2.modeling_mamba2", "mamba2_chunk_scan")
    return scan(x, dt, A, B, C, CHUNK, D=D, dt_bias=dt_bias, dt_softplus=True)


def _their_mamba1(*inputs: Any) -> Any:
    return mamba1_scan(_from("transformers.models.mamba.modeling_mamba", "mamba_selective_scan"), *inputs)


def _mamba_ssm_narrow_scan(_: Any, *inputs: Any) -> Any:
    return mamba1_scan(_from("mamba_ssm.ops.selective_scan_interface", "selective_scan_fn"), *inputs)


def mamba1_scan(
    scan: Contender, x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any, gate: Any
) -> Any:
    x, B, C, gate = (array.flatten(2).mT for array in (x, B, C, gate))
    return scan(x, dt.mT, A, B, C, D, gate, dt_bias, True).mT[..., None]


def _their_delta_rule(*inputs: Any) -> Any:
    scan = _from("transformers.models.qwen3_next.modeling_qwen3_next", "torch_chunk_gated_delta_rule")
    return scan(*inputs, use_qk_l2norm_in_kernel=True)[0]


def _their_selective_step(*inputs: Any) -> Any:
    model = "mamba" if inputs[2].ndim == 2 else "mamba2"
    return in_their_shapes(
        _from(f"transformers.models.{model}.modeling_{model}", f"{model}_selective_state_update"), *inputs
    )


def _their_delta_step(*inputs: Any) -> Any:
    step = _from("transformers.models.qwen3_next.modeling_qwen3_next", "torch_recurrent_gated_delta_rule")
    return step(
        *inputs[:-1], initial_state=inputs[-1], output_final_state=True, use_qk_l2norm_in_kernel=True
    )[0]


def _mamba_ssm_scan(_: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any) -> Any:
    scan = _from("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    return scan(x, dt, A, B, C, 2 * CHUNK, D=D, dt_bias=dt_bias, dt_softplus=True)


def _mamba_ssm_step(_: Any, *inputs: Any) -> Any:
    return in_their_shapes(
        _from("mamba_ssm.ops.triton.selective_state_update", "selective_state_update"), *inputs
    )


def in_their_shapes(
    update: Contender, x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any, *rest: Any
) -> Any:
    *gate, state = rest
    if gate:  # as one head of many channels
        x, dt, B, C, z = (array.flatten(1) for array in (x, dt, B, C, gate[0]))
        return update(state[:, :, 0], x, dt, A, B, C, D, z=z, dt_bias=dt_bias, dt_softplus=True)[
            :, None, :, None
        ]
    dt, D, dt_bias = (array[..., None].expand(*array.shape, x.shape[-1]) for array in (dt[:, 0], D, dt_bias))
    A = A[:, None, None].expand(state.shape[1:])
    return update(state, x[:, 0], dt, A, B[:, 0], C[:, 0], D, dt_bias=dt_bias, dt_softplus=True)[:, None]


def _fla_scan(_: Any, *inputs: Any) -> Any:
    return _from("fla.ops.gated_delta_rule", "chunk_gated_delta_rule")(*inputs, use_qk_l2norm_in_kernel=True)[
        0
    ]


def _fla_step(_: Any, *inputs: Any) -> Any:
    return fla_step(_from("fla.ops.gated_delta_rule", "fused_recurrent_gated_delta_rule"), *inputs)


def fla_step(step: Contender, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> Any:
    return step(
        q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )[0]
