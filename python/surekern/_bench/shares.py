"""Where a model's time on a GPU goes."""

from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

MATRIX_MULTIPLIES = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")


def share_left_over(call: Callable[[], object]) -> float:
    """Of its kernels' time, what is neither in a matrix multiply nor in surekern."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    events = profiler.key_averages()
    kernels = [event for event in events if event.device_type.name == "CUDA"]
    total = sum(kernel.device_time_total for kernel in kernels)
    ours = sum(kernel.device_time_total for kernel in kernels if "surekern" in kernel.key)
    multiplying = sum(event.self_device_time_total for event in events if event.key in MATRIX_MULTIPLIES)
    return float(1 - (ours + multiplying) / total)
