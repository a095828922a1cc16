"""What the ranks of the distributed tests run. Other processes can import it, as they cannot a test file."""

import os
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import surekern as sk
from helpers.checks import assert_same_bits
from helpers.gradients import gradients
from surekern._distributed import ring
from surekern.distributed import context_parallel_attention

RANKS = 4
# By their sizes. The smaller ones number their ranks differently from the whole.
GROUPS = {4: None, 2: [1, 3], 3: [0, 2, 3], 1: [2]}
_groups = {}


def join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    sk.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS, timeout=timedelta(seconds=90)
    )
    _groups.update({size: ranks and dist.new_group(ranks) for size, ranks in GROUPS.items()})


def group_of(size):
    return _groups[size]


def slices_of(tensors, rank, size, device):
    return [tensor.tensor_split(size, 1)[rank].to(device) for tensor in tensors]


def attend(rank, size, tensors, options, device):
    *heads, change = slices_of(tensors, rank, size, device)
    function = partial(context_parallel_attention, group=_groups[size], **options)
    runs = [(function(*heads), *gradients(function, heads, {}, [change])) for _ in range(2)]
    assert_same_bits(*runs)
    return [result.cpu() for result in runs[0]]


def order_of_events(rank, size):
    events, pass_on, launch = [], ring.Ring.pass_on, sk.fmha._run

    def passing(self, tensors, tag=0):
        events.append("S" if tag else "s")
        arrive = pass_on(self, tensors, tag)
        return lambda: events.append("W" if tag else "w") or arrive()

    def computing(operation, arguments):
        events.extend("c" * (operation.name.startswith("attention") and arguments["q"].numel() > 0))
        return launch(operation, arguments)

    q = torch.randn(1, 8, 1, 8, requires_grad=True)
    with (
        mock.patch.object(ring.Ring, "pass_on", passing),
        mock.patch("surekern.fmha._run", computing),
        mock.patch("surekern._frameworks.gradients.run", computing),
    ):
        out = context_parallel_attention(q, q, q, group=_groups[size], causal=True)
        events.append(" ")
        out.sum().backward()
    return "".join(events)


def refusal(rank, size, mistake):
    q = k = v = torch.zeros(1, 8, 2, 16)
    options = {"causal": True}
    if rank == 1:
        q, k, v, options = {
            "length": (q[:, :7], k[:, :7], v[:, :7], options),
            "type": (q.half(), k.half(), v.half(), options),
            "causal": (q, k, v, {}),
            "heads": (q, k[..., :8], v, options),
            "keys": (q, k[:, :7], v[:, :7], options),
        }[mistake]
    with pytest.raises(ValueError, match=r"^context_parallel_attention: ") as error:
        context_parallel_attention(q, k, v, group=_groups[size], **options)
    return str(error.value).partition(": ")[2]


def under_autocast_and_compiled(rank, size):
    torch.manual_seed(rank)
    q, function = (
        torch.randn(1, 8, 2, 16),
        partial(context_parallel_attention, group=_groups[size], causal=True),
    )
    expected = function(*[q.bfloat16()] * 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(torch.compile(lambda x: function(x, x, x), backend="eager")(q), expected)
    (gradient,) = torch.autograd.grad(function(q.requires_grad_(), q, q).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
    return expected.dtype
