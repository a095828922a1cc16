"""Workloads for the norms."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import surekern
from surekern._bench.workload import (
    Contender,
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

SHAPES = {
    "cuda": [
        (1, 4096),
        (64, 3584),
        (1024, 4096),
        (16384, 768),
        (16384, 3584),
        (16384, 8192),
        (4096, 16384),
        (524288, 128),
        (16384, 4099),
    ],
    "cpu": [(1, 4096), (64, 4096), (4096, 4096)],
}
OPTION_SHAPE = 16384, 4096
SWEPT_WIDTHS = [32, 63, 111, 128, 255, 500, 768, 1025, 2047, 3584, 4099, 8191, 12288, 16385, 32768, 65537]
SWEPT_WIDTHS += [131072, 262147, 1048576]


def _rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def _add_rms_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    total = x + residual
    return _rms_norm(total, weight), total


def _layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def _gated_rms_norm(x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return _rms_norm(x * functional.silu(gate), weight)


# PyTorch's version, and how many arrays of rows and of columns it takes.
_OPERATIONS: dict[str, tuple[Contender, int, int]] = {
    "rms_norm": (_rms_norm, 1, 1),
    "add_rms_norm": (_add_rms_norm, 2, 1),
    "layer_norm": (_layer_norm, 1, 2),
    "gated_rms_norm": (_gated_rms_norm, 2, 1),
}
_AT_EVERY_SHAPE = "rms_norm", "add_rms_norm", "layer_norm"


def workloads(device: torch.device) -> list[Workload]:
    kernels = [workload(name, *shape, device) for name in _AT_EVERY_SHAPE for shape in SHAPES[device.type]]
    if device.type == "cpu":
        return kernels
    options = [workload("gated_rms_norm", *OPTION_SHAPE, device), _wide_residual(device), _to_float8(device)]
    return kernels + options + _host_overhead(device)


def sweep(device: torch.device) -> list[Workload]:
    return [
        replace(
            workload(name, swept_elements(device) // width, width, device),
            swept=("width", width),
            variants={},
        )
        for name in ("rms_norm", "layer_norm")
        for width in SWEPT_WIDTHS
    ]


def demo(device: torch.device) -> list[Workload]:
    return [workload(name, 16384 if device.type == "cuda" else 512, 3584, device) for name in _AT_EVERY_SHAPE]


def workload(name: str, rows: int, width: int, device: torch.device) -> Workload:
    eager, row_arrays, column_arrays = _OPERATIONS[name]
    ours = getattr(surekern, name)
    peers = {"eager": eager, **compiled(eager, device)}
    if name == "rms_norm":
        peers |= installed("flashinfer", device, lambda flashinfer, x, weight: flashinfer.rmsnorm(x, weight))

    def error(*inputs: Any) -> float:
        ends = [0, -1]
        arrays = [doubles(array[ends] if array.ndim == 2 else array) for array in inputs]
        actual, expected = ours(*inputs), getattr(surekern.reference, name)(*arrays)
        if isinstance(actual, tuple):
            actual, expected = actual[0], expected[0]
        return relative_error(actual[ends], expected)

    results = 2 if name.startswith("add") else 1
    shapes = [(rows, width)] * row_arrays + [(width,)] * column_arrays
    return Workload(
        name,
        label(rows, width),
        lambda: tuple(random(device, *shape) for shape in shapes),
        ours,
        peers,
        error,
        moved_bytes=((row_arrays + results) * rows + column_arrays) * width * value_type(device).itemsize,
        variants=in_16_bits(ours, device),
    )


def _wide_residual(device: torch.device) -> Workload:
    usual = workload("add_rms_norm", *OPTION_SHAPE, device)

    def make_inputs() -> Inputs:
        x, residual, weight = usual.make_inputs()
        return x, residual.float(), weight

    def eager(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
        y, total = _add_rms_norm(x, residual, weight.float())
        return y.to(x.dtype), total

    return replace(
        usual,
        operation="add_rms_norm, float32 residual",
        make_inputs=make_inputs,
        peers={"eager": eager, **compiled(eager, device)},
        moved_bytes=usual.moved_bytes * 3 // 2,
    )


def _to_float8(device: torch.device) -> Workload:
    usual, scale = workload("rms_norm", *OPTION_SHAPE, device), 0.05
    ours = partial(surekern.rms_norm, out_scale=scale)

    def eager(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (_rms_norm(x, weight) / scale).clamp(-448, 448).to(torch.float8_e4m3fn)

    def error(x: torch.Tensor, weight: torch.Tensor) -> float:
        """Beyond float8's own rounding."""
        expected = surekern.reference.rms_norm(doubles(x[-2:]), doubles(weight), out_scale=scale)
        return max(relative_error(ours(x, weight)[-2:], expected) - 2**-4, 0)

    peers = {"eager": eager, **compiled(eager, device)}
    moved_bytes = usual.moved_bytes * 3 // 4
    return replace(
        usual, operation="rms_norm, to float8", ours=ours, peers=peers, error=error, moved_bytes=moved_bytes
    )


def _host_overhead(device: torch.device) -> list[Workload]:
    small, out = on_host(workload("rms_norm", 1, 4096, device)), random(device, 1, 4096)
    into = replace(
        small,
        operation=f"{small.operation}, out=",
        ours=lambda x, weight: surekern.rms_norm(x, weight, out=out),
    )
    return [small, into, on_host(workload("add_rms_norm", 1, 4096, device))]
