"""Workloads for the causal convolution: width 4, with a bias and SiLU."""

from functools import partial

import torch
from torch.nn import functional

import surekern
from surekern._bench.workload import (
    Inputs,
    Workload,
    compiled,
    doubles,
    installed,
    label,
    random,
    relative_error,
    value_type,
)

WIDTH = 4
SHAPES = {
    "cuda": [(1, 4096, 1025), (8, 4096, 2048), (8, 4096, 2047), (1, 8192, 8192), (64, 5120, 128)],
    "cpu": [(1, 1536, 2048)],
}
UPDATE_SHAPES = {"cuda": [(1, 8192), (64, 8192), (256, 8192), (1024, 8192)], "cpu": [(8, 4096)]}


def workloads(device: torch.device) -> list[Workload]:
    convolutions = [
        _convolution(*shape, last, device) for last in (False, True) for shape in SHAPES[device.type]
    ]
    return convolutions + [_update(*shape, device) for shape in UPDATE_SHAPES[device.type]]


def demo(device: torch.device) -> list[Workload]:
    shape = (8, 4096, 2048) if device.type == "cuda" else (1, 1536, 2048)
    return [_convolution(*shape, False, device)]


def _conv1d(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    y = functional.conv1d(x, weight[:, None], bias, padding=WIDTH - 1, groups=x.shape[1])
    return functional.silu(y[..., : x.shape[2]])


def _shifted_sums(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """The form that torch.compile fuses into one kernel."""
    padded = functional.pad(x, (WIDTH - 1, 0))
    taps = (weight[:, i, None] * padded[..., i : i + x.shape[2]] for i in range(WIDTH))
    return functional.silu(sum(taps, bias[:, None]))


def _convolution(
    batch: int, channels: int, length: int, channels_last: bool, device: torch.device
) -> Workload:
    ours = partial(surekern.causal_conv1d, activation="silu")

    def make_inputs() -> Inputs:
        x = (
            random(device, batch, length, channels).mT
            if channels_last
            else random(device, batch, channels, length)
        )
        return x, random(device, channels, WIDTH), random(device, channels)

    def error(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> float:
        last = doubles(x[-1:, -64:]), doubles(weight[-64:]), doubles(bias[-64:])
        return relative_error(
            ours(x, weight, bias)[-1:, -64:], surekern.reference.causal_conv1d(*last, activation="silu")
        )

    peers = {"eager": _conv1d, **compiled(_shifted_sums, device)}
    peers |= installed(
        "causal_conv1d", device, lambda peer, *inputs: peer.causal_conv1d_fn(*inputs, activation="silu")
    )
    return Workload(
        "conv, channels last" if channels_last else "conv, time last",
        label(batch, channels, length),
        make_inputs,
        ours,
        peers,
        error,
        moved_bytes=(2 * batch * length + WIDTH + 1) * channels * value_type(device).itemsize,
    )


def _step(x: torch.Tensor, state: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    window = torch.cat([state, x[..., None]], -1)
    state.copy_(window[..., 1:])
    return functional.silu((window * weight).sum(-1) + bias)


def _update(batch: int, channels: int, device: torch.device) -> Workload:
    ours = partial(surekern.causal_conv1d_update, activation="silu")
    shapes = (batch, channels), (batch, channels, WIDTH - 1), (channels, WIDTH), (channels,)

    def error(*inputs: torch.Tensor) -> float:
        expected = surekern.reference.causal_conv1d_update(*map(doubles, inputs), activation="silu")
        return relative_error(ours(*inputs), expected)

    return Workload(
        "update",
        label(batch, channels),
        lambda: tuple(random(device, *shape) for shape in shapes),
        ours,
        {"eager": _step, **compiled(_step, device)},
        error,
        moved_bytes=(2 * batch * WIDTH + WIDTH + 1) * channels * value_type(device).itemsize,
    )
