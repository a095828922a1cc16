"""Workloads for the norms."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

import surekern
from surekern._bench.workload import (
    Contender,
    Workload,
    compiled,
    doubles,
    installed,
    label,
    random,
    relative_error,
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


def _rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def _add_rms_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    total = x + residual
    return _rms_norm(total, weight), total


def _layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


# PyTorch's version, and how many arrays of rows and of columns it takes.
_OPERATIONS: dict[str, tuple[Contender, int, int]] = {
    "rms_norm": (_rms_norm, 1, 1),
    "add_rms_norm": (_add_rms_norm, 2, 1),
    "layer_norm": (_layer_norm, 1, 2),
}


def workloads(device: torch.device) -> list[Workload]:
    kernels = [_workload(name, *shape, device) for name in _OPERATIONS for shape in SHAPES[device.type]]
    return kernels + (_host_overhead(device) if device.type == "cuda" else [])


def demo(device: torch.device) -> list[Workload]:
    return [_workload(name, 16384 if device.type == "cuda" else 512, 3584, device) for name in _OPERATIONS]


def _workload(name: str, rows: int, width: int, device: torch.device) -> Workload:
    eager, row_arrays, column_arrays = _OPERATIONS[name]
    ours = getattr(surekern, name)
    peers = {"eager": eager, **compiled(eager, device)}
    if name == "rms_norm":
        peers |= installed("flashinfer", device, lambda flashinfer, x, weight: flashinfer.rmsnorm(x, weight))

    def error(*inputs: Any) -> float:
        ends = [0, -1]
        arrays = [doubles(array[ends] if array.ndim == 2 else array) for array in inputs]
        actual, expected = ours(*inputs), getattr(surekern.reference, name)(*arrays)
        if row_arrays == 2:
            actual, expected = actual[0], expected[0]
        return relative_error(actual[ends], expected)

    shapes = [(rows, width)] * row_arrays + [(width,)] * column_arrays
    return Workload(
        name,
        label(rows, width),
        lambda: tuple(random(device, *shape) for shape in shapes),
        ours,
        peers,
        error,
        moved_bytes=(2 * row_arrays * rows + column_arrays) * width * value_type(device).itemsize,
    )


def _host_overhead(device: torch.device) -> list[Workload]:
    small = _workload("rms_norm", 1, 4096, device)
    small = replace(small, peers={"eager": _rms_norm}, moved_bytes=0, on_host=True)
    out = random(device, 1, 4096)
    return [
        replace(small, operation="rms_norm, host"),
        replace(
            small,
            operation="rms_norm, host, out=",
            ours=lambda x, weight: surekern.rms_norm(x, weight, out=out),
        ),
    ]
