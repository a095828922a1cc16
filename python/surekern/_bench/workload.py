"""What a benchmark consists of, and helpers for writing one."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

Contender = Callable[..., Any]
Inputs = tuple[Any, ...]
# Eight times an H100's L2, so that large arrays come from memory.
ROTATED_BYTES = 400e6


class Variant(NamedTuple):
    """Another call of surekern's, timed beside a workload's own."""

    call: Contender
    # The workload's work over this call's. Its time is multiplied by this.
    work_ratio: float = 1
    # From the workload's inputs to this call's.
    prepare: Callable[..., Inputs] = lambda *inputs: inputs


@dataclass(frozen=True)
class Workload:
    operation: str
    shape: str
    make_inputs: Callable[[], Inputs]
    ours: Contender
    peers: dict[str, Contender]
    # From the inputs, runs our function and returns its error against the float64 reference.
    error: Callable[..., float]
    # What must be read and written; 0 where a copy is no yardstick.
    moved_bytes: int = 0
    flops: float = 0
    tokens: int = 0
    # On a GPU. Otherwise the calls are eager, and are timed until the GPU has finished them.
    in_graph: bool = True
    # Times the host's share of an eager call, not the GPU's work.
    on_host: bool = False
    variants: dict[str, Variant] = field(default_factory=dict)
    # Its time is that of this workload's scores at our dense causal rate. The limit is that or the floor.
    # Its `prepare` takes the device.
    at_dense_rate: Variant | None = None
    # On a GPU, each contender runs alone until the power limit has set the clock.
    is_sustained: bool = False
    # In a sweep: what is varied, and its value here.
    swept: tuple[str, int] | None = None
    # Its work over that of its operation at the usual size, if the two are to be compared.
    work_growth: float | None = None
    # Also finds the most memory that it and each peer take.
    compares_memory: bool = False
    # Also finds the share of its GPU time outside matrix multiplies and surekern.
    is_profiled: bool = False
    rotated_bytes: float = ROTATED_BYTES
    # If not 0, the last so many inputs are the results' gradients, and only the backward pass is timed.
    changes: int = 0


def recorded(function: Contender, changes: int, *inputs: torch.Tensor) -> Inputs:
    """Runs the forward pass on all but the last `changes` inputs, and returns the arguments of `backward`."""
    leaves = tuple(value.detach().requires_grad_() for value in inputs[:-changes])
    return inputs[0], function(*leaves), leaves, inputs[-changes:]


def backward(_: torch.Tensor, results: Any, leaves: Inputs, changes: Inputs) -> tuple[torch.Tensor, ...]:
    """As in any set of inputs, the first tells the timers the device."""
    return torch.autograd.grad(results, leaves, changes, retain_graph=True)


def gradients(function: Contender, changes: int, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return backward(*recorded(function, changes, *inputs))


def value_type(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def swept_elements(device: torch.device) -> int:
    """About how many a sweep's input has at each size."""
    return 2**25 if device.type == "cuda" else 2**21


def random(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=value_type(device))


def doubles(tensor: torch.Tensor) -> Any:
    return tensor.cpu().double().numpy()


def relative_error(actual: torch.Tensor, expected: Any) -> float:
    """The largest error, over the largest expected value."""
    return float(np.abs(doubles(actual) - expected).max() / np.abs(expected).max())


def gradient_error(
    found: Sequence[torch.Tensor], plain: Contender, inputs: Sequence[torch.Tensor], changes: int
) -> float:
    """Against float64 autograd of plain PyTorch."""
    expected = gradients(plain, changes, *(value.double() for value in inputs))
    return max(
        relative_error(actual, doubles(wanted)) for actual, wanted in zip(found, expected, strict=True)
    )


def both_passes(workload: Workload, error: Callable[..., float]) -> Workload:
    """Its last input is the result's gradient."""
    return replace(
        workload,
        operation=f"{workload.operation}, with forward",
        ours=partial(gradients, workload.ours, 1),
        peers={name: partial(gradients, peer, 1) for name, peer in workload.peers.items()},
        error=error,
        changes=0,
    )


def label(*sizes: int) -> str:
    return " x ".join(map(str, sizes))


def on_host(workload: Workload) -> Workload:
    """The host's share of a small workload's eager call, beside its first peer's."""
    peers = dict([next(iter(workload.peers.items()))])
    name = f"{workload.operation}, host"
    return replace(
        workload,
        operation=name,
        peers=peers,
        moved_bytes=0,
        flops=0,
        variants={},
        on_host=True,
        is_sustained=False,
    )


def in_16_bits(call: Contender, device: torch.device) -> dict[str, Variant]:
    """On the CPU, whose workloads are float32."""
    types = {"bfloat16": torch.bfloat16, "float16": torch.float16} if device.type == "cpu" else {}
    return {name: Variant(call, prepare=partial(_in_type, dtype)) for name, dtype in types.items()}


def _in_type(dtype: torch.dtype, *inputs: torch.Tensor) -> Inputs:
    return tuple(value.to(dtype) if value.is_floating_point() else value for value in inputs)


def compiled(function: Contender, device: torch.device) -> dict[str, Contender]:
    """`torch.compile` as a peer, on a GPU."""
    return {"compiled": torch.compile(function, dynamic=False)} if device.type == "cuda" else {}


def installed(package: str, device: torch.device, call: Contender) -> dict[str, Contender]:
    """Another GPU kernel library as a peer, if it is there. `call` takes its module, then the inputs."""
    if device.type != "cuda" or find_spec(package) is None:
        return {}
    return {package: lambda *inputs: call(importlib.import_module(package), *inputs)}
