"""Workloads for attention."""

from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import surekern
from surekern._bench.workload import Contender, Workload, doubles, installed, random, relative_error


class Problem(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    size: int
    causal: bool = False
    decoding: bool = False


PROBLEMS = {
    "cuda": [
        Problem(64, 128, 12, 12, 64),
        Problem(32, 384, 16, 16, 64),
        Problem(32, 512, 12, 12, 64),
        Problem(4, 4096, 32, 32, 64),
        Problem(4, 4096, 32, 32, 64, causal=True),
        Problem(16, 1024, 32, 8, 128, causal=True),
        Problem(4, 4096, 32, 8, 128, causal=True),
        Problem(1, 16384, 32, 8, 128, causal=True),
        Problem(4, 4096, 16, 16, 128),
        Problem(1, 16384, 16, 16, 128),
        Problem(2, 8192, 8, 8, 256, causal=True),
        Problem(2, 8192, 8, 8, 256),
    ],
    "cpu": [
        Problem(8, 128, 12, 12, 64),
        Problem(1, 2048, 16, 4, 128, causal=True),
        Problem(4, 4096, 32, 8, 128, decoding=True),
    ],
}


def workloads(device: torch.device) -> list[Workload]:
    backends: dict[str, SDPBackend | None] = {"SDPA": None}
    if device.type == "cuda":
        backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "SDPA flash": SDPBackend.FLASH_ATTENTION}
    return [_workload(problem, backends, device) for problem in PROBLEMS[device.type]]


def demo(device: torch.device) -> list[Workload]:
    problem = (
        Problem(4, 4096, 32, 8, 128, True) if device.type == "cuda" else Problem(1, 1024, 8, 2, 128, True)
    )
    return [_workload(problem, {"SDPA": None}, device)]


def _sdpa(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, backend: SDPBackend | None, causal: bool
) -> torch.Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    with nullcontext() if backend is None else sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def _workload(problem: Problem, backends: dict[str, SDPBackend | None], device: torch.device) -> Workload:
    batch, length, heads, kv_heads, size, causal, decoding = problem
    queries = 1 if decoding else length
    ours = partial(surekern.attention, causal=causal)

    def error(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> float:
        last = doubles(q[-1:, -200:, -1:]), doubles(k[-1:, :, -1:]), doubles(v[-1:, :, -1:])
        return relative_error(
            ours(q, k, v)[-1:, -200:, -1:], surekern.reference.attention(*last, causal=causal)
        )

    peers: dict[str, Contender] = {
        name: partial(_sdpa, backend=backend, causal=causal) for name, backend in backends.items()
    }
    peers |= installed(
        "flash_attn", device, lambda peer, *inputs: peer.flash_attn_func(*inputs, causal=causal)
    )
    shapes = (batch, queries, heads, size), (batch, length, kv_heads, size), (batch, length, kv_heads, size)
    return Workload(
        "decoding" if decoding else "causal attention" if causal else "attention",
        f"{batch}, {length}, {heads}/{kv_heads}, {size}",
        lambda: tuple(random(device, *shape) for shape in shapes),
        ours,
        peers,
        error,
        flops=4 * batch * heads * queries * length * size / (2 if causal else 1),
    )
