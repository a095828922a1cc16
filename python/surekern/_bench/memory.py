"""The most memory that a call takes, for its results and scratch together."""

import ctypes
import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from surekern._bench.workload import Contender, Inputs, Workload, backward, recorded


def peak_bytes(workload: Workload, contender: Contender, inputs: Inputs) -> int | None:
    """None where the system cannot tell."""
    call = partial(contender, *inputs)
    if workload.changes:
        call = partial(backward, *recorded(contender, workload.changes, *inputs))
    return _peak_on_gpu(call) if inputs[0].is_cuda else _peak_on_cpu(call)


def _peak_on_gpu(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _peak_on_cpu(call: Callable[[], object]) -> int | None:
    """The growth of the resident set, because PyTorch does not see the CPU kernels' scratch."""
    call()  # the first call also loads code and starts threads
    gc.collect()  # or earlier arrays might be freed during the call
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse resident pages
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _process_bytes("VmHWM")
    except (AttributeError, KeyError, OSError):  # not glibc, or a sandbox
        return None
    _results = call()  # kept, because Linux counts the present size more exactly than a past one
    return _process_bytes("VmHWM") - before


def _process_bytes(field: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].removesuffix("kB")) * 1024
