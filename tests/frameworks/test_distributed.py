"""Attention over a sequence that is spread over ranks."""

import numpy as np
import pytest
import torch

import surekern as sk
from helpers import distributed_ranks
from helpers.arrays import randn
from helpers.checks import assert_close, reference
from helpers.gradients import assert_accurate, random_like
from surekern._distributed import schedule
from surekern.distributed import context_parallel_attention


def check(on_ranks, size, heads, device, **options):
    (change,) = random_like(sk.attention(*heads))
    parts = on_ranks(size, distributed_ranks.attend, [*heads, change], options, device)
    out, *found = (torch.cat(slices, 1) for slices in zip(*parts, strict=True))
    eps = torch.finfo(out.dtype).eps
    assert_close(out, reference("attention", *heads, **options), atol=max(eps, 4e-6))
    assert_accurate(found, "attention", heads, options, [change])


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("causal", [False, True])
def test_results_and_gradients_are_those_of_the_whole_sequence(on_ranks, size, causal, device, dtype):
    heads = [randn(2, size * 150, count, 64, device="cpu", dtype=dtype) for count in (4, 2, 2)]
    check(on_ranks, size, heads, device, causal=causal)


@pytest.mark.parametrize("size", [1, 3, 4])
@pytest.mark.parametrize("length", [0, 1, 2, 37])
def test_odd_groups_and_lengths(on_ranks, size, length, device):
    shapes = [(1, size * length, count, width) for count, width in ((3, 200), (1, 200), (1, 24))]
    heads = [randn(*shape, device="cpu", dtype=torch.bfloat16) for shape in shapes]
    check(on_ranks, size, heads, device, causal=True, scale=0.05)


def test_without_causality_queries_and_keys_may_differ_in_number(on_ranks, device):
    check(on_ranks, 2, [randn(1, length, 2, 32, device="cpu") for length in (6, 90, 90)], device)


@pytest.mark.parametrize("size", range(1, 9))
@pytest.mark.parametrize("length", [1, 2, 7, 64])
def test_each_visible_pair_is_met_once_and_every_step_is_balanced(size, length):
    def positions(rank):
        kept = schedule.kept_length(length)
        own, other = (np.arange(length) + of * length for of in (rank, schedule.mirror(rank, size)))
        return np.sort(np.concatenate([own[:kept], other[kept:]]))

    met, work = np.zeros((size * length,) * 2, int), np.zeros((size, size), int)
    for rank in range(size):
        for number, step in enumerate(schedule.steps(rank, size, length, causal=True)):
            queries, keys = positions(rank)[step.queries], positions((rank - number) % size)[step.keys]
            pairs = (
                np.tri(len(queries), dtype=int) if step.causal else np.ones((len(queries), len(keys)), int)
            )
            met[np.ix_(queries, keys)] += pairs
            work[rank, number] = pairs.sum()
    assert (met == np.tri(size * length)).all()
    assert np.ptp(work, axis=0).max() <= length * (length % 2)


def test_each_transfer_is_under_way_while_a_step_is_computed(on_ranks):
    """s and w start and wait for keys, S and W for their gradients; c computes."""
    assert on_ranks(3, distributed_ranks.order_of_events) == ["scwscwc scSwscWSwcWSW"] * 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("length", "Lq is 7 on rank 1, but 8 on rank 0"),
        ("type", "type is torch.float16 on rank 1, but torch.float32 on rank 0"),
        ("causal", "causal is 0 on rank 1, but 1 on rank 0"),
        ("heads", "k has shape (1, 8, 2, 8)"),
        ("keys", "k has 7 tokens, but with causal it must have q's 8"),
    ],
)
def test_a_mistake_on_one_rank_raises_on_all(on_ranks, mistake, message):
    first, second = on_ranks(2, distributed_ranks.refusal, mistake)
    assert second.startswith(message)
    assert first in (second, "the arguments on rank 1 were refused; see its error")


def test_autocast_compiling_and_a_second_derivative(on_ranks):
    assert on_ranks(2, distributed_ranks.under_autocast_and_compiled) == [torch.bfloat16] * 2


def test_without_a_process_group_the_error_says_so():
    q = torch.zeros(1, 8, 2, 16)
    with pytest.raises(RuntimeError, match="there is no process group"):
        context_parallel_attention(q, q, q)
    with pytest.raises(TypeError, match=r"k is of type ndarray, but must be a torch\.Tensor"):
        context_parallel_attention(q, q.numpy(), q)
