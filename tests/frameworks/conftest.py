"""Ranks are processes on this machine, joined by gloo over loopback. On a GPU they share the one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from helpers import distributed_ranks


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    """Calls `function(rank, size, *arguments)` on each rank of a group, and returns the results."""
    context = multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, context) for _ in range(distributed_ranks.RANKS)]
    store = str(tmp_path_factory.mktemp("ranks") / "store")
    for joining in [
        worker.submit(distributed_ranks.join, rank, store) for rank, worker in enumerate(workers)
    ]:
        joining.result(120)

    def call(size, function, *arguments):
        members = [workers[rank] for rank in distributed_ranks.GROUPS[size] or range(distributed_ranks.RANKS)]
        calls = [each.submit(function, rank, size, *arguments) for rank, each in enumerate(members)]
        return [each.result(120) for each in calls]

    yield call
    for worker in workers:
        worker.shutdown(cancel_futures=True)
