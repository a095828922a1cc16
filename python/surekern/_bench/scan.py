"""Workloads for the scans: Mamba-2 with heads of 64 and N = 128, Mamba-1 with N = 16, and K = V = 128."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch

import surekern
from surekern._bench import scan_peers
from surekern._bench.workload import (
    Contender,
    Inputs,
    Variant,
    Workload,
    doubles,
    label,
    on_host,
    random,
    relative_error,
)

# Batch, length, heads and groups.
SHAPES = {
    "cuda": {
        "Mamba-2": [(4, 4096, 128, 8), (1, 32768, 128, 8), (1, 4096, 80, 1), (1, 32768, 16, 1)],
        "delta rule": [(4, 4096, 32, 32), (1, 8192, 32, 16), (1, 32768, 8, 2)],
        "Mamba-1": [(4, 4096, 5120, 1), (1, 4096, 5120, 1)],
    },
    "cpu": {
        "Mamba-2": [(1, 2048, 24, 1)],
        "delta rule": [(1, 2048, 16, 16)],
        "Mamba-1": [(1, 2048, 1536, 1)],
    },
}
UPDATE_BATCHES = {"cuda": [256, 1], "cpu": [8]}
PACKED_LENGTHS = [17, 4096, 1, 2047, 3000, 512, 8192, 2, 1025, 130, 3555, 999, 6000, 1000, 2192]
CHECKED_TOKENS = 2048


@dataclass(frozen=True)
class Kind:
    """Its inputs are in the order of `scan` and `update`, and the last axis but one is heads or groups."""

    # From the tokens' axes, the heads, the groups and the device.
    inputs: Callable[[tuple[int, ...], int, int, torch.device], Inputs]
    state: tuple[int, int]
    # From the module with the functions, or their references; the inputs; and options.
    scan: Contender
    update: Contender


def _mamba2_inputs(tokens: tuple[int, ...], heads: int, groups: int, device: torch.device) -> Inputs:
    x, B, C = (random(device, *tokens, *shape) for shape in [(heads, 64), (groups, 128), (groups, 128)])
    A, D, dt_bias = -16 * torch.rand(heads, device=device), *torch.randn(2, heads, device=device)
    return x, random(device, *tokens, heads), A, B, C, D, dt_bias - 4


def _mamba1_inputs(tokens: tuple[int, ...], heads: int, groups: int, device: torch.device) -> Inputs:
    x, gate = (random(device, *tokens, heads, 1) for _ in range(2))
    B, C = (random(device, *tokens, groups, 16) for _ in range(2))
    A, D, dt_bias = -16 * torch.rand(heads, 16, device=device), *torch.randn(2, heads, device=device)
    return x, random(device, *tokens, heads), A, B, C, D, dt_bias - 4, gate


def _delta_inputs(tokens: tuple[int, ...], heads: int, groups: int, device: torch.device) -> Inputs:
    q, k, v = (random(device, *tokens, count, 128) for count in (groups, groups, heads))
    return q, k, v, -torch.rand(*tokens, heads, device=device) / 4, random(device, *tokens, heads).sigmoid()


def _selective(functions: Any, *inputs: Any, name: str, **options: Any) -> Any:
    x, dt, A, B, C, D, dt_bias, *gate = inputs
    options |= {"dt_bias": dt_bias, "dt_softplus": True, "gate": gate[0] if gate else None}
    return getattr(functions, name)(x=x, dt=dt, A=A, B=B, C=C, D=D, **options)


def _delta(functions: Any, *inputs: Any, name: str, **options: Any) -> Any:
    return getattr(functions, name)(*inputs, l2_norm=True, **options)


_SELECTIVE = partial(_selective, name="selective_scan"), partial(_selective, name="selective_state_update")
_DELTA = partial(_delta, name="gated_delta_rule"), partial(_delta, name="gated_delta_update")
KINDS = {
    "Mamba-2": Kind(_mamba2_inputs, (64, 128), *_SELECTIVE),
    "delta rule": Kind(_delta_inputs, (128, 128), *_DELTA),
    "Mamba-1": Kind(_mamba1_inputs, (1, 16), *_SELECTIVE),
}


def workloads(device: torch.device) -> list[Workload]:
    shapes = SHAPES[device.type]
    scans = sequence_workloads(device)
    updates = [
        _update(name, batch, *shapes[name][0][2:], device)
        for name in KINDS
        for batch in UPDATE_BATCHES[device.type]
    ]
    if device.type == "cpu":
        return scans + updates
    packed = [_packed(name, *shapes[name][0][2:], device) for name in KINDS]
    return [*scans, *packed, *updates, on_host(updates[1])]


def sequence_workloads(device: torch.device) -> list[Workload]:
    rows = [of_sequences(name, *shape, device) for name in KINDS for shape in SHAPES[device.type][name]]
    return rows + [_with_time_last(row, device) for row in rows if row.operation == "Mamba-1"]


def _with_time_last(row: Workload, device: torch.device) -> Workload:
    """The only order in memory that mamba-ssm's kernel takes without a copy."""
    return replace(
        row,
        operation=f"{row.operation}, time last",
        make_inputs=lambda: time_last(*row.make_inputs()),
        peers=scan_peers.of_time_last(device),
        variants={},
    )


def demo(device: torch.device) -> list[Workload]:
    scan = of_sequences("Mamba-2", 1, 2048, 80 if device.type == "cuda" else 8, 1, device)
    return [
        replace(scan, peers={"eager": scan_peers.chunked_mamba2}),
        _update("delta rule", 8, 32, 32, device),
    ]


def _name(batch: int, length: int | None, heads: int, groups: int) -> str:
    return f"{label(batch, length) if length else batch}, {heads}/{groups}"


def _bytes(name: str, tokens: int, heads: int, groups: int, device: torch.device) -> int:
    """Of the inputs that have tokens, and the outputs."""
    arrays = [array for array in KINDS[name].inputs((1, 1), heads, groups, device) if array.ndim > 2]
    return tokens * sum(array.nbytes for array in [*arrays, arrays[2 if name == "delta rule" else 0]])


def _first_heads(inputs: Inputs, heads: int, groups: int, *tokens: slice) -> Inputs:
    """Up to two of the first group, as float64."""
    kept = min(heads // groups, 2)

    def part(array: torch.Tensor) -> Any:
        if array.ndim <= len(tokens):
            return doubles(array[:kept])
        return doubles(array[tokens][:, :, : kept if array.shape[2] == heads else 1])

    return tuple(map(part, inputs))


def time_last(*inputs: torch.Tensor) -> Inputs:
    return tuple(x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x for x in inputs)


def _in_type(dtype: torch.dtype, *inputs: torch.Tensor) -> Inputs:
    return tuple(array.to(dtype) if array.dtype == inputs[0].dtype else array for array in inputs)


def of_sequences(
    name: str, batch: int, length: int, heads: int, groups: int, device: torch.device
) -> Workload:
    kind = KINDS[name]
    ours = partial(kind.scan, surekern)

    def error(*inputs: torch.Tensor) -> float:
        tokens = slice(-1, None), slice(CHECKED_TOKENS)
        expected = kind.scan(surekern.reference, *_first_heads(inputs, heads, groups, *tokens))
        return relative_error(ours(*inputs)[tokens][:, :, : expected.shape[2]], expected)

    types = (
        {"float16": torch.float16, "float32": torch.float32}
        if device.type == "cuda"
        else {"bfloat16": torch.bfloat16}
    )
    variants = {name: Variant(ours, prepare=partial(_in_type, dtype)) for name, dtype in types.items()}
    if device.type == "cuda":
        variants["invariant"] = Variant(partial(ours, batch_invariant=True))
    return Workload(
        name,
        _name(batch, length, heads, groups),
        partial(kind.inputs, (batch, length), heads, groups, device),
        ours,
        scan_peers.of_scan(name, device),
        error,
        moved_bytes=_bytes(name, batch * length, heads, groups, device),
        variants=variants,
    )


def _packed(name: str, heads: int, groups: int, device: torch.device) -> Workload:
    """Sequences that continue from states in a pool, beside as many tokens in a batch."""
    kind, sequences, tokens = KINDS[name], len(PACKED_LENGTHS), sum(PACKED_LENGTHS)
    cu_seqlens = torch.tensor([0, *accumulate(PACKED_LENGTHS)], dtype=torch.int32, device=device)
    slots = torch.arange(sequences, dtype=torch.int32, device=device).flip(0)

    def make_inputs() -> Inputs:
        return *kind.inputs((1, tokens), heads, groups, device), torch.randn(
            sequences, heads, *kind.state, device=device
        )

    def ours(*inputs: torch.Tensor) -> Any:
        arrays = (array[0] if array.ndim > 2 else array for array in inputs[:-1])
        return kind.scan(
            surekern, *arrays, cu_seqlens=cu_seqlens, state=inputs[-1], state_out=inputs[-1], slots=slots
        )

    def error(*inputs: torch.Tensor) -> float:
        first = _first_heads(inputs[:-1], heads, groups, slice(None), slice(PACKED_LENGTHS[0]))
        expected = kind.scan(
            surekern.reference, *first, state=doubles(inputs[-1][-1:, : min(heads // groups, 2)])
        )[0]
        return relative_error(ours(*inputs)[: len(expected), : expected.shape[1]], expected)

    def batched(*inputs: torch.Tensor) -> Inputs:
        return tuple(array[0].unflatten(0, (8, -1)) if array.ndim > 2 else array for array in inputs[:-1])

    return Workload(
        f"{name}, packed",
        f"{tokens} in {sequences}, {heads}/{groups}",
        make_inputs,
        ours,
        {},
        error,
        moved_bytes=_bytes(name, tokens, heads, groups, device)
        + 8 * sequences * heads * kind.state[0] * kind.state[1],
        variants={"dense": Variant(partial(kind.scan, surekern), prepare=batched)},
    )


def _update(name: str, batch: int, heads: int, groups: int, device: torch.device) -> Workload:
    kind = KINDS[name]

    def make_inputs() -> Inputs:
        return *kind.inputs((batch, 1), heads, groups, device), torch.randn(
            batch, heads, *kind.state, device=device
        )

    def ours(*inputs: torch.Tensor) -> Any:
        return kind.update(surekern, *inputs[:-1], state=inputs[-1])

    def error(*inputs: torch.Tensor) -> float:
        first, state = _first_heads(inputs[:-1], heads, groups, slice(None), slice(None)), inputs[-1]
        expected = kind.update(surekern.reference, *first, state=doubles(state[:, : min(heads // groups, 2)]))
        return relative_error(ours(*inputs)[:, :, : expected.shape[2]], expected)

    variants = {
        "transposed": Variant(ours, prepare=lambda *inputs: (*inputs[:-1], inputs[-1].mT.contiguous().mT))
    }
    if device.type == "cuda":
        variants["16-bit state"] = Variant(
            ours, prepare=lambda *inputs: (*inputs[:-1], inputs[-1].bfloat16())
        )
    return Workload(
        f"{name}, update",
        _name(batch, None, heads, groups),
        make_inputs,
        ours,
        scan_peers.of_update(name, device),
        error,
        moved_bytes=_bytes(name, batch, heads, groups, device)
        + 8 * batch * heads * kind.state[0] * kind.state[1],
        variants=variants,
    )
