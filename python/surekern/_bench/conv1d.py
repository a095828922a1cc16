"""Workloads for the causal convolution: width 4, with a bias and SiLU."""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn import functional

import surekern
from surekern._bench.workload import (
    Inputs,
    Workload,
    compiled,
    doubles,
    in_16_bits,
    installed,
    label,
    on_host,
    random,
    relative_error,
    swept_elements,
    value_type,
)

WIDTH = 4
SHAPES = {
    "cuda": [(1, 4096, 1025), (8, 4096, 2048), (8, 4096, 2047), (1, 8192, 8192), (64, 5120, 128)],
    "cpu": [(1, 1536, 2048)],
}
UPDATE_SHAPES = {"cuda": [(1, 8192), (64, 8192), (256, 8192), (1024, 8192)], "cpu": [(8, 4096)]}
PACKED_LENGTHS = [4096, 1, 2047, 17, 3000, 512, 2, 1025, 130, 3555, 999, 1000]
SWEPT_LENGTHS = [16, 31, 64, 127, 129, 256, 511, 1019, 1025, 2047, 4096, 8191]


def workloads(device: torch.device) -> list[Workload]:
    convolutions = [
        convolution(*shape, last, device) for last in (False, True) for shape in SHAPES[device.type]
    ]
    updates = [_update(*shape, device) for shape in UPDATE_SHAPES[device.type]]
    if device.type == "cpu":
        return convolutions + updates
    return [*convolutions, _packed(4096, device), *updates, on_host(updates[0])]


def sweep(device: torch.device) -> list[Workload]:
    channels = 4096 if device.type == "cuda" else 256
    tokens = swept_elements(device) // channels
    return [
        replace(
            convolution(tokens // length, channels, length, last, device),
            swept=("length", length),
            variants={},
        )
        for last in (False, True)
        for length in SWEPT_LENGTHS
    ]


def demo(device: torch.device) -> list[Workload]:
    shape = (8, 4096, 2048) if device.type == "cuda" else (1, 1536, 2048)
    return [convolution(*shape, False, device)]


def _conv1d(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    y = functional.conv1d(x, weight[:, None], bias, padding=WIDTH - 1, groups=x.shape[1])
    return functional.silu(y[..., : x.shape[2]])


def _shifted_sums(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """The form that torch.compile fuses into one kernel."""
    padded = functional.pad(x, (WIDTH - 1, 0))
    taps = (weight[:, i, None] * padded[..., i : i + x.shape[2]] for i in range(WIDTH))
    return functional.silu(sum(taps, bias[:, None]))


def convolution(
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
        variants=in_16_bits(ours, device),
    )


def _packed(channels: int, device: torch.device) -> Workload:
    """Sequences that continue from shuffled states, and replace them."""
    sequences, tokens = len(PACKED_LENGTHS), sum(PACKED_LENGTHS)
    offsets = [0, *accumulate(PACKED_LENGTHS)]
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)

    def ours(x: Any, state: Any, weight: Any, bias: Any, slots: Any) -> Any:
        states = {"state": state, "state_out": state, "slots": slots}
        return surekern.causal_conv1d(x, weight, bias, activation="silu", cu_seqlens=cu_seqlens, **states)

    def eager(x: Any, state: Any, weight: Any, bias: Any, slots: Any) -> Any:
        joined = [
            torch.cat([old, new.T], -1)
            for old, new in zip(state[slots], x.split(PACKED_LENGTHS), strict=True)
        ]
        state[slots] = torch.stack([inputs[:, 1 - WIDTH :] for inputs in joined])
        sums = [functional.conv1d(inputs, weight[:, None], bias, groups=channels).T for inputs in joined]
        return functional.silu(torch.cat(sums))

    def error(x: Any, state: Any, weight: Any, bias: Any, slots: Any) -> float:
        few = doubles(x[:, :64]), doubles(weight[:64]), doubles(bias[:64])
        states = {"state": doubles(state[:, :64]), "slots": slots.tolist()}
        expected = surekern.reference.causal_conv1d(*few, activation="silu", cu_seqlens=offsets, **states)
        return relative_error(ours(x, state, weight, bias, slots)[:, :64], expected)

    return Workload(
        "conv, packed",
        f"{label(tokens, channels)} in {sequences}",
        lambda: (random(device, tokens, channels), *_states_and_filter(sequences, channels, device)),
        ours,
        {"eager": eager},
        error,
        moved_bytes=(2 * tokens + 2 * sequences * (WIDTH - 1) + WIDTH + 1)
        * channels
        * value_type(device).itemsize,
    )


def _states_and_filter(sequences: int, channels: int, device: torch.device) -> Inputs:
    arrays = (
        random(device, *shape) for shape in [(sequences, channels, WIDTH - 1), (channels, WIDTH), (channels,)]
    )
    return *arrays, torch.randperm(sequences, dtype=torch.int32, device=device)


def _step(x: Any, state: Any, weight: Any, bias: Any, slots: Any) -> Any:
    window = torch.cat([state[slots], x[..., None]], -1)
    state[slots] = window[..., 1:]
    return functional.silu((window * weight).sum(-1) + bias)


def _update(batch: int, channels: int, device: torch.device) -> Workload:
    def ours(x: Any, state: Any, weight: Any, bias: Any, slots: Any) -> Any:
        return surekern.causal_conv1d_update(x, state, weight, bias, activation="silu", slots=slots)

    def error(*inputs: torch.Tensor) -> float:
        *arrays, slots = inputs
        expected = surekern.reference.causal_conv1d_update(
            *map(doubles, arrays), activation="silu", slots=slots.tolist()
        )
        return relative_error(ours(*inputs), expected)

    return Workload(
        "update",
        label(batch, channels),
        lambda: (random(device, batch, channels), *_states_and_filter(batch, channels, device)),
        ours,
        {"eager": _step, **compiled(_step, device)},
        error,
        moved_bytes=(2 * batch * WIDTH + WIDTH + 1) * channels * value_type(device).itemsize,
        variants=in_16_bits(ours, device),
    )
