"""Calls share no mutable state."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from helpers.both_passes import Call, every_function
from helpers.checks import assert_same_bits

THREADS = 8


@pytest.fixture(params=["cpu", "cuda-one stream", "cuda-own streams"])
def streams(request):
    """One for each thread."""
    if request.param == "cpu":
        return [None] * THREADS
    request.getfixturevalue("cuda")
    own = [torch.cuda.Stream() for _ in range(THREADS)]
    return own if request.param.endswith("own streams") else own[:1] * THREADS


@pytest.fixture
def _switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@every_function
@pytest.mark.usefixtures("_switching_often")
def test_eight_threads_with_different_sizes_get_the_bits_that_each_gets_alone(name, streams):
    device = "cuda" if streams[0] else "cpu"
    calls = [Call.varied(name, seed, device, dtype=torch.float16) for seed in range(THREADS)]
    alone, start = [call.run() for call in calls], Barrier(THREADS)

    def repeat(call, stream):
        with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            if stream:
                stream.wait_stream(torch.cuda.default_stream())
                torch.cuda._sleep(50_000_000)  # so that the threads' kernels pile up, and then overlap
            start.wait()
            return [call.run() for _ in range(20 if stream else 6)]

    with ThreadPoolExecutor(THREADS) as pool:
        together = list(pool.map(repeat, calls, streams))
    if device == "cuda":
        torch.cuda.synchronize()
    for expected, runs in zip(alone, together, strict=True):
        for found in runs:
            assert_same_bits(found, expected)
