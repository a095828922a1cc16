"""Workloads for training: the backward passes of the norms and the convolution, and both of attention's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import SDPBackend

import surekern
from surekern._bench import conv1d, fmha, norm
from surekern._bench.workload import (
    Contender,
    Inputs,
    Workload,
    doubles,
    gradients,
    label,
    random,
    relative_error,
    value_type,
)

NORM_SHAPES = {
    "cuda": [(16384, 768), (16384, 4096), (4096, 16384), (524288, 128), (16384, 4099)],
    "cpu": [(64, 4096), (4096, 4096)],
}
ATTENTION_PROBLEMS = {
    "cuda": [
        fmha.ENCODER,
        fmha.Problem(4, 4096, 32, 32, 64, causal=True),
        fmha.PROMPT,
        fmha.LONG_PROMPT,
        fmha.Problem(4, 4096, 16, 16, 128),
        fmha.Problem(16, 1024, 32, 8, 128, causal=True),
        fmha.Problem(2, 8192, 8, 8, 256, causal=True),
    ],
    "cpu": fmha.CPU_PROBLEMS[:2],
}
# Only so many of the last rows get a gradient in a check, which keeps its reference small.
CHECKED_ROWS = 64


def workloads(device: torch.device) -> list[Workload]:
    shapes = NORM_SHAPES[device.type]
    norms = [of_norm(name, *shape, device) for name in ("rms_norm", "layer_norm") for shape in shapes]
    fused = norm.OPTION_SHAPE if device.type == "cuda" else shapes[0]
    norms += [of_norm(name, *fused, device) for name in ("add_rms_norm", "gated_rms_norm")]
    convolutions = [
        of_convolution(*shape, last, device) for last in (False, True) for shape in conv1d.SHAPES[device.type]
    ]
    packed = [_packed(4096, device)] if device.type == "cuda" else []
    return [
        *norms,
        *convolutions,
        *packed,
        *(of_attention(problem, device) for problem in ATTENTION_PROBLEMS[device.type]),
    ]


def demo(device: torch.device) -> list[Workload]:
    return []


def _error(
    found: Sequence[torch.Tensor], plain: Contender, inputs: Sequence[torch.Tensor], changes: int
) -> float:
    """Against float64 autograd of plain PyTorch."""
    expected = gradients(plain, changes, *(value.double() for value in inputs))
    return max(
        relative_error(actual, doubles(wanted)) for actual, wanted in zip(found, expected, strict=True)
    )


def _with_changes(forward: Workload, changes: int) -> Workload:
    """Its backward pass alone. The results are like its first input."""

    def make_inputs() -> Inputs:
        inputs = forward.make_inputs()
        return *inputs, *(torch.randn_like(inputs[0]) for _ in range(changes))

    peers = {"eager": forward.peers["eager"]}
    return replace(forward, make_inputs=make_inputs, peers=peers, variants={}, changes=changes)


def of_norm(name: str, rows: int, width: int, device: torch.device) -> Workload:
    changes = 2 if name.startswith("add") else 1
    workload = _with_changes(norm.workload(name, rows, width, device), changes)

    def last_rows(arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [array[-CHECKED_ROWS:] if array.ndim == 2 else array for array in arrays]

    def error(*inputs: torch.Tensor) -> float:
        for change in inputs[-changes:]:
            change[:-CHECKED_ROWS] = 0
        found = last_rows(gradients(workload.ours, changes, *inputs))
        for change in inputs[-changes:]:
            change[:-CHECKED_ROWS].normal_()
        return _error(found, workload.peers["eager"], last_rows(inputs), changes)

    # The add_ forms read only the total, and write one gradient for both its terms.
    arrays = {"add_rms_norm": 4, "gated_rms_norm": 5}.get(name, 3)
    return replace(workload, error=error, moved_bytes=arrays * rows * width * value_type(device).itemsize)


def of_convolution(
    batch: int, channels: int, length: int, channels_last: bool, device: torch.device
) -> Workload:
    workload = _with_changes(conv1d.convolution(batch, channels, length, channels_last, device), 1)
    moved_bytes = 3 * batch * channels * length * value_type(device).itemsize
    return _checked_by_channels(replace(workload, moved_bytes=moved_bytes))


def _checked_by_channels(workload: Workload) -> Workload:
    def last_channels(arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [array[:, -CHECKED_ROWS:] if array.ndim == 3 else array[-CHECKED_ROWS:] for array in arrays]

    def error(*inputs: torch.Tensor) -> float:
        return _error(
            last_channels(gradients(workload.ours, 1, *inputs)),
            workload.peers["eager"],
            last_channels(inputs),
            1,
        )

    return replace(workload, error=error)


def _packed(channels: int, device: torch.device) -> Workload:
    lengths = conv1d.PACKED_LENGTHS
    dense = of_convolution(1, channels, sum(lengths), True, device)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)

    def ours(x: Any, *filters: Any) -> Any:
        return surekern.causal_conv1d(x.squeeze(0).T, *filters, activation="silu", cu_seqlens=offsets).T[None]

    def eager(x: Any, *filters: Any) -> Any:
        return torch.cat([dense.peers["eager"](piece, *filters) for piece in x.split(lengths, 2)], 2)

    workload = _checked_by_channels(replace(dense, ours=ours, peers={"eager": eager}))
    return replace(
        workload, operation="conv, packed", shape=f"{label(sum(lengths), channels)} in {len(lengths)}"
    )


def of_attention(problem: fmha.Problem, device: torch.device) -> Workload:
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "SDPA flash": SDPBackend.FLASH_ATTENTION}
    forward = fmha.dense(problem, backends if device.type == "cuda" else {"SDPA": None}, device)
    group = problem.heads // problem.kv_heads

    def make_inputs() -> Inputs:
        inputs = forward.make_inputs()
        return *inputs, random(device, *inputs[0].shape)

    def last_head(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        return [q[-1:, -CHECKED_ROWS:, -group:], k[-1:, :, -1:], v[-1:, :, -1:]]

    def error(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, change: torch.Tensor) -> float:
        change = torch.cat([torch.zeros_like(change[:, :-CHECKED_ROWS]), change[:, -CHECKED_ROWS:]], 1)
        keys = torch.arange(problem.length, device=device)
        mask = keys <= keys[-CHECKED_ROWS:, None] if problem.causal else None
        plain = partial(_transposed_back, partial(fmha.sdpa, backend=SDPBackend.MATH, attn_mask=mask))
        found = last_head(*gradients(forward.ours, 1, q, k, v, change))
        return _error(found, plain, [*last_head(q, k, v), last_head(change, k, v)[0]], 1)

    peers: dict[str, Contender] = {
        name: partial(gradients, peer if name == "flash_attn" else partial(_transposed_back, peer), 1)
        for name, peer in forward.peers.items()
    }
    return replace(
        forward,
        operation=f"{forward.operation}, with forward",
        make_inputs=make_inputs,
        ours=partial(gradients, forward.ours, 1),
        peers=peers,
        error=error,
    )


def _transposed_back(sdpa: Contender, *inputs: torch.Tensor) -> Any:
    return sdpa(*inputs).transpose(1, 2)
