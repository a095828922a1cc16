"""Workloads for rope and gated activations, and their backward passes."""

from dataclasses import replace
from functools import partial
from importlib import import_module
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
    gradients,
    installed,
    label,
    on_host,
    random,
    relative_error,
    value_type,
)

# Tokens, heads, KV heads, head size and turned columns.
HEADS = {
    "cuda": [
        (64, 32, 8, 128, 128),
        (1639, 32, 8, 128, 128),
        (16384, 32, 8, 128, 128),
        (16384, 9, 3, 64, 64),
        (16384, 16, 2, 256, 64),
        (8191, 32, 32, 80, 32),
        (8191, 16, 16, 72, 72),
    ],
    "cpu": [(2048, 32, 8, 128, 128)],
}
WIDTHS = {"cuda": [(64, 14336), (512, 11008), (4096, 14336), (4095, 4099)], "cpu": [(512, 11008)]}
POSITIONS = 16384
CHECKED_ROWS = 16


def workloads(device: torch.device) -> list[Workload]:
    shapes = HEADS[device.type]
    turns = [rope(*shape, device, normed=normed) for normed in (False, True) for shape in shapes]
    turns += [rope(*shapes[2 if device.type == "cuda" else 0], device, interleaved=True)]
    gates = [activation("silu", *shape, device) for shape in WIDTHS[device.type]]
    gates += [activation(kind, *WIDTHS[device.type][-2:][0], device) for kind in ("gelu", "gelu_tanh")]
    forward = [workload for workload, _ in turns + gates]
    backward = [workload for _, workload in turns + gates if workload.moved_bytes >= 2**24]
    return (
        forward + backward + ([on_host(turns[0][0]), on_host(gates[0][0])] if device.type == "cuda" else [])
    )


def demo(device: torch.device) -> list[Workload]:
    return []


def _with_backward(
    forward: Workload, plain: Contender, changes: Any, moved_bytes: int
) -> tuple[Workload, Workload]:
    """`changes` makes the results' gradients from the inputs."""

    def make_inputs() -> Inputs:
        inputs = forward.make_inputs()
        return *inputs, *changes(*inputs)

    def error(*inputs: torch.Tensor) -> float:
        found = gradients(forward.ours, count, *inputs)
        expected = gradients(plain, count, *(value.float() for value in inputs))
        return max(
            relative_error(a[-CHECKED_ROWS:], doubles(b[-CHECKED_ROWS:]))
            for a, b in zip(found, expected, strict=True)
        )

    count = 2 if forward.operation.startswith("rope") else 1
    name = f"{forward.operation}, backward"
    backward = replace(
        forward,
        operation=name,
        make_inputs=make_inputs,
        peers={"PyTorch": plain},
        error=error,
        moved_bytes=moved_bytes,
        changes=count,
    )
    return forward, backward


def rope(
    tokens: int,
    heads: int,
    kv_heads: int,
    size: int,
    turned: int,
    device: torch.device,
    normed: bool = False,
    interleaved: bool = False,
) -> tuple[Workload, Workload]:
    """With float32 tables and a position for each token."""
    angles = torch.outer(torch.arange(POSITIONS), 1e4 ** -torch.linspace(0, 1, turned // 2)).to(device)
    cos, sin, positions = angles.cos(), angles.sin(), torch.arange(tokens, device=device)

    def call(
        function: Any, q: Any, k: Any, *weights: Any, tables: Inputs = (cos, sin), **options: Any
    ) -> Any:
        named = dict(zip(("q_weight", "k_weight"), weights, strict=False))
        return function(q, k, *tables, interleaved=interleaved, **named, **options)

    ours: Contender = partial(call, surekern.rope, positions=positions)

    def plain(q: Any, k: Any, *weights: Any) -> Any:
        c, s = (table[positions, None].to(q.dtype) for table in (cos, sin))
        results = []
        for number, x in enumerate((q, k)):
            x = functional.rms_norm(x, (size,), weights[number], 1e-6) if weights else x
            axis = -1 if interleaved else -2
            a, b = x[..., :turned].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
            y = torch.stack([a * c - b * s, b * c + a * s], axis).flatten(-2)
            results.append(y if turned == size else torch.cat([y, x[..., turned:]], -1))
        return tuple(results)

    def error(q: Any, k: Any, *weights: Any) -> float:
        last = [doubles(x[-CHECKED_ROWS:]) for x in (q, k)]
        tables = tuple(doubles(table[positions[-CHECKED_ROWS:]]) for table in (cos, sin))
        expected = call(surekern.reference.rope, *last, *map(doubles, weights), tables=tables)
        return max(
            relative_error(a[-CHECKED_ROWS:], b) for a, b in zip(ours(q, k, *weights), expected, strict=True)
        )

    def make_inputs() -> Inputs:
        weights = [random(device, size) for _ in range(2 * normed)]
        return random(device, tokens, heads, size), random(device, tokens, kv_heads, size), *weights

    peers = {"PyTorch": plain} | compiled(plain, device)
    if turned == size and not (normed or interleaved):
        whole = [torch.cat([table[None, :tokens]] * 2, -1).to(value_type(device)) for table in (cos, sin)]
        peers |= installed(
            "liger_kernel",
            device,
            lambda _, q, k: import_module("liger_kernel.ops.rope").rope_forward(
                *(x[None].transpose(1, 2) for x in (q, k)), *whole
            ),
        )
    head_bytes, angle_bytes = (
        tokens * (heads + kv_heads) * size * value_type(device).itemsize,
        4 * tokens * turned,
    )
    forward = Workload(
        "rope" + ", with norms" * normed + ", interleaved" * interleaved,
        f"{tokens}, {heads}/{kv_heads}, {size}" + f" ({turned} turn)" * (turned < size),
        make_inputs,
        ours,
        peers,
        error,
        2 * head_bytes + angle_bytes,
    )
    return _with_backward(
        forward,
        plain,
        lambda q, k, *_: map(torch.randn_like, (q, k)),
        (2 + normed) * head_bytes + angle_bytes,
    )


def activation(kind: str, rows: int, width: int, device: torch.device) -> tuple[Workload, Workload]:
    """On the halves of one array."""
    ours: Contender = partial(surekern.gated_activation, activation=kind)

    def plain(gate: Any, up: Any) -> Any:
        if kind == "silu":
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh" if kind == "gelu_tanh" else "none") * up

    def error(*halves: Any) -> float:
        expected = surekern.reference.gated_activation(
            *(doubles(x[-CHECKED_ROWS:]) for x in halves), activation=kind
        )
        return relative_error(ours(*halves)[-CHECKED_ROWS:], expected)

    array_bytes = rows * width * value_type(device).itemsize
    forward = Workload(
        f"gated {kind}",
        label(rows, width),
        lambda: random(device, rows, 2 * width).chunk(2, -1),
        ours,
        {"PyTorch": plain} | compiled(plain, device),
        error,
        3 * array_bytes,
    )
    return _with_backward(forward, plain, lambda *_: [random(device, rows, width)], 5 * array_bytes)
