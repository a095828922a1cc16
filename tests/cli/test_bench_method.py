"""How the benchmark measures, on workloads whose cost is known."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from helpers.programs import run_python
from surekern._bench import measure, scaling
from surekern._bench.workload import Workload
from surekern._cli.bench import _timed_together

MB = 2**20


def peak_of(workload_code):
    """In a fresh process: after other tests' failed allocations, glibc keeps freed pages resident."""
    printed = run_python(f"""
        import torch
        from surekern._bench import memory, topp
        from surekern._bench.workload import Workload

        workload = {workload_code}
        print(memory.peak_bytes(workload, workload.ours, workload.make_inputs()))
    """)
    if printed == "None":
        pytest.skip("this system cannot reset a process's peak memory")
    return int(printed)


def test_the_peak_counts_results_and_freed_scratch_but_not_inputs(device):
    make_inputs = f"lambda: (torch.ones({16 * MB}, device='{device}'),)"
    ours = "lambda x: x.repeat(3)[: len(x)].clone()"
    peak = peak_of(f"Workload('', '', {make_inputs}, {ours}, {{}}, None)")
    assert peak == pytest.approx((3 + 1) * 64 * MB, rel=0.1)


def test_the_peak_counts_the_scratch_that_a_cpu_kernel_allocates_itself():
    vocabulary = 4 * MB
    peak = peak_of(f"topp.workload(topp.CASES[0], 1, {vocabulary}, device=torch.device('cpu'))")
    assert peak > 0.8 * 4 * vocabulary


def test_workloads_timed_together_keep_their_own_times(monkeypatch):
    def timer_of(contender, sets, waits):
        return lambda: len(sets[0][0]) * 1e-6

    monkeypatch.setattr(measure, "_eager_timer", timer_of)
    small = Workload("", "3", lambda: (torch.ones(3),), torch.neg, {}, lambda x: 0)
    large = replace(small, shape="30", make_inputs=lambda: (torch.ones(30),))
    rows = measure.measure([small, large], torch.device("cpu"))
    assert {row.shape: row.surekern_us for row in rows} == pytest.approx({"3": 3, "30": 30})


def test_the_sizes_of_an_operation_share_their_rounds(device):
    groups = _timed_together(scaling.workloads(torch.device(device)))
    assert len(groups) == 8
    assert all(len(group) == 3 and len({each.operation for each in group}) == 1 for group in groups)


@pytest.mark.parametrize("start", [0.0, 0.25, 0.5, 0.75])
def test_a_sustained_time_does_not_depend_on_where_the_clocks_swing_begins(start, monkeypatch):
    clock = SimpleNamespace(now=start, perf_counter=lambda: clock.now)
    monkeypatch.setattr(measure, "time", clock)

    def timer():
        seconds = 1e-3 * (1 + 0.1 * math.sin(2 * math.pi * clock.now))
        clock.now += seconds
        return seconds

    assert measure._sustained(timer) == pytest.approx(1000, rel=0.01)
