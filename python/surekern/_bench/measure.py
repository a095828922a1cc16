"""Timing workloads: rotating inputs and outputs, contenders in alternation, medians."""

import itertools
import math
import platform
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import surekern
from surekern._bench.memory import peak_bytes
from surekern._bench.shares import share_left_over
from surekern._bench.workload import ROTATED_BYTES, Contender, Inputs, Workload, backward, recorded

MOST_SETS = 32
ROUNDS = 15
# The work in one timing, against which the cost of starting it is small.
SECONDS_PER_TIMING = {"cuda": 2e-3, "cpu": 2e-2}
MOST_CALLS = 256
COPIES = "copy", "elementwise"
# At its power limit, an H100's clock swings by a tenth about once a second. Less would see one phase of that.
SETTLING_SECONDS, SUSTAINED_SECONDS = 0.15, 1.0
TOLERANCE = {torch.bfloat16: 1e-2, torch.float32: 1e-4}

Timer = Callable[[], float]
"""Times a run of calls, and returns seconds a call."""


class WrongResultError(Exception):
    pass


@dataclass(frozen=True)
class Measurement:
    operation: str
    shape: str
    dtype: str
    error: float
    surekern_us: float
    floor_us: float | None
    limit_us: float | None
    peers_us: dict[str, float]
    # Peers that raised, with their messages.
    failed_peers: dict[str, str]
    # By how much two timings of the same peer differed, as a fraction.
    noise: float
    flops: float
    tokens: int
    variants_us: dict[str, float]
    swept: tuple[str, int] | None
    work_growth: float | None
    # The most that a call takes: results and scratch.
    peak_bytes: int | None
    peers_peak_bytes: dict[str, int | None]
    # Of its GPU time, outside matrix multiplies and surekern.
    share_left_over: float | None = None


class _Prepared(NamedTuple):
    timers: dict[str, Timer]
    # From each timer's microseconds.
    conclude: Callable[[dict[str, float]], Measurement]


def measure(workloads: list[Workload], device: torch.device) -> list[Measurement]:
    """Times them all in the same rounds, so their arrays must fit in memory together."""
    if not (any(workload.changes for workload in workloads) and device.type == "cuda"):
        return _measure(workloads, device)
    # A backward pass runs on its forward pass's stream, and the default one cannot be captured.
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream(device)):
        return _measure(workloads, device)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all, because PyTorch keeps freed memory for each stream."""
    return torch.cuda.Stream(device)


def _measure(workloads: list[Workload], device: torch.device) -> list[Measurement]:
    torch.set_num_threads(surekern.get_num_threads())
    torch.compiler.reset()
    prepared = [_prepare(workload, device) for workload in workloads]
    is_sustained = device.type == "cuda" and all(workload.is_sustained for workload in workloads)
    times = (_sustained_microseconds if is_sustained else _median_microseconds)(
        [each.timers for each in prepared]
    )
    return [each.conclude(its_times) for each, its_times in zip(prepared, times, strict=True)]


def _prepare(workload: Workload, device: torch.device) -> _Prepared:
    torch.manual_seed(0)
    sets = [workload.make_inputs()]
    dtype = sets[0][0].dtype
    error = workload.error(*sets[0])
    if not error <= TOLERANCE[dtype]:
        raise WrongResultError(f"{workload.operation} at {workload.shape} is wrong: its error is {error:.3g}")
    set_bytes = workload.moved_bytes if workload.changes else _bytes_of(sets[0], workload.ours(*sets[0]))
    has_peak = workload.work_growth or workload.compares_memory
    peak = peak_bytes(workload, workload.ours, sets[0]) if has_peak else None
    set_count = _set_count(set_bytes, workload.rotated_bytes)
    sets += [workload.make_inputs() for _ in range(set_count - 1)]

    make_timer: Callable[..., Timer] = partial(_eager_timer, waits=not workload.on_host)
    if device.type == "cuda" and workload.in_graph and not workload.on_host:
        make_timer = _graph_timer

    def timer_of(contender: Contender) -> Timer:
        if not workload.changes:
            return make_timer(contender, sets)
        return make_timer(backward, [recorded(contender, workload.changes, *inputs) for inputs in sets])

    timers = {"surekern": timer_of(workload.ours)}
    failed = {}
    for name, peer in workload.peers.items():
        try:
            timers[name] = timer_of(peer)
        except Exception as failure:  # a peer that cannot run this shape must not end the benchmark
            failed[name] = str(failure).strip().partition("\n")[0]
    peers = [name for name in workload.peers if name not in failed]
    peaks = {name: peak_bytes(workload, workload.peers[name], sets[0]) for name in peers if has_peak}
    for name, variant in workload.variants.items():
        timers[name] = make_timer(variant.call, [variant.prepare(*inputs) for inputs in sets])
    twice = peers[0] if peers else "surekern"
    timers["again"] = timers[twice]
    copies = _copy_timers(workload.moved_bytes, device, make_timer)

    def conclude(times: dict[str, float]) -> Measurement:
        dense = workload.at_dense_rate
        floor = min((times[name] for name in copies), default=None)
        return Measurement(
            operation=workload.operation,
            shape=workload.shape,
            dtype=str(dtype).removeprefix("torch."),
            error=error,
            surekern_us=times["surekern"],
            floor_us=floor,
            limit_us=max(
                floor or 0, _dense_microseconds(dense.call, dense.prepare, device) * dense.work_ratio
            )
            if dense
            else None,
            peers_us={name: times[name] for name in peers},
            failed_peers=failed,
            noise=abs(times["again"] / times[twice] - 1),
            flops=workload.flops,
            tokens=workload.tokens,
            variants_us={name: times[name] * each.work_ratio for name, each in workload.variants.items()},
            swept=workload.swept,
            work_growth=workload.work_growth,
            peak_bytes=peak,
            peers_peak_bytes=peaks,
            share_left_over=share_left_over(lambda: workload.ours(*sets[0]))
            if workload.is_profiled
            else None,
        )

    return _Prepared({**timers, **copies}, conclude)


def describe_machine(device: torch.device) -> dict[str, Any]:
    info = surekern.info()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        lines = [
            line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")
        ]
        model = lines[0].partition(":")[2].strip() if lines else platform.machine()
        name = f"{model} ({info['instruction_set']}, {info['threads']} threads)"
    return {"surekern": info["version"], "torch": torch.__version__, "device": name}


def _bytes_of(*values: Any) -> int:
    return sum(_bytes_of(*v) if isinstance(v, tuple) else getattr(v, "nbytes", 0) for v in values)


def _set_count(bytes_per_set: int, rotated_bytes: float = ROTATED_BYTES) -> int:
    return min(MOST_SETS, math.ceil(rotated_bytes / bytes_per_set))


def _copy_timers(
    moved_bytes: int, device: torch.device, make_timer: Callable[..., Timer]
) -> dict[str, Timer]:
    """The floor is the faster of the system's copy and an elementwise kernel that moves the same bytes."""
    if not moved_bytes:
        return {}
    words = moved_bytes // 8
    sets = [
        (torch.randn(words, device=device), torch.empty(words, device=device))
        for _ in range(_set_count(moved_bytes))
    ]
    return {
        "copy": make_timer(lambda source, target: target.copy_(source), sets),
        "elementwise": make_timer(lambda source, target: torch.neg(source, out=target), sets),
    }


def _median_microseconds(groups: list[dict[str, Timer]]) -> list[dict[str, float]]:
    seconds: list[dict[str, list[float]]] = [{name: [] for name in group} for group in groups]
    turns = [(number, name) for number, group in enumerate(groups) for name in group]
    # A GPU at its power limit runs faster after a frugal kernel, so each round has another order.
    shuffled = random.Random(0).sample
    for _ in range(ROUNDS):
        for number, name in shuffled(turns, len(turns)):
            seconds[number][name].append(groups[number][name]())
    return [{name: statistics.median(times) * 1e6 for name, times in group.items()} for group in seconds]


def _mean_microseconds(timer: Timer, duration: float) -> float:
    end, seconds = time.perf_counter() + duration, [timer()]
    while time.perf_counter() < end:
        seconds.append(timer())
    return statistics.fmean(seconds) * 1e6


def _sustained(timer: Timer) -> float:
    _mean_microseconds(timer, SETTLING_SECONDS)
    return _mean_microseconds(timer, SUSTAINED_SECONDS)


def _sustained_microseconds(groups: list[dict[str, Timer]]) -> list[dict[str, float]]:
    """A copy does not reach the power limit."""
    copies = _median_microseconds(
        [{name: group[name] for name in COPIES if name in group} for group in groups]
    )
    return [
        of_copies | {name: _sustained(timer) for name, timer in group.items() if name not in COPIES}
        for group, of_copies in zip(groups, copies, strict=True)
    ]


@cache
def _dense_microseconds(call: Contender, make_inputs: Callable[..., Inputs], device: torch.device) -> float:
    return _sustained(_graph_timer(call, [make_inputs(device)]))


def _calls_per_timing(contender: Contender, inputs: Inputs) -> int:
    device = inputs[0].device
    finish = torch.get_device_module(device).synchronize
    for _ in range(3):  # the first calls compile and tune
        finish()
        start = time.perf_counter()
        contender(*inputs)
        finish()
    return min(math.ceil(SECONDS_PER_TIMING[device.type] / (time.perf_counter() - start)), MOST_CALLS)


def _rotation(contender: Contender, sets: list[Inputs], calls: int) -> Callable[[], None]:
    """A function that makes `calls` calls, each on the set after the last one's."""
    order = itertools.cycle(range(len(sets)))
    results = [None] * len(sets)  # kept, so that outputs rotate too

    def rotate() -> None:
        for number in itertools.islice(order, calls):
            results[number] = contender(*sets[number])

    return rotate


def _eager_timer(contender: Contender, sets: list[Inputs], waits: bool) -> Timer:
    finish = torch.get_device_module(sets[0][0].device).synchronize
    calls = _calls_per_timing(contender, sets[0])
    rotate = _rotation(contender, sets, calls)
    if calls * ROUNDS > len(sets):  # so that no timing is the first to touch an output's memory
        for _ in range(math.ceil(len(sets) / calls)):
            rotate()

    def timer() -> float:
        finish()
        start = time.perf_counter()
        rotate()
        if waits:
            finish()
        return (time.perf_counter() - start) / calls

    return timer


def _graph_timer(contender: Contender, sets: list[Inputs]) -> Timer:
    # A replay repeats the same calls, so the graph goes through every set.
    calls = math.ceil(_calls_per_timing(contender, sets[0]) / len(sets)) * len(sets)
    rotate = _rotation(contender, sets, calls)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_side_stream(sets[0][0].device)):
        rotate()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    # The default argument keeps alive the arrays that the graph reads and writes.
    def timer(owner: object = rotate) -> float:
        graph.replay()  # keeps the GPU busy while the timed replay is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls

    return timer
