"""What the ranks of the DTensor tests run. Each builds the same whole arrays, and takes its shards."""

import re
from functools import cache
from random import Random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication

import surekern as sk
from helpers import distributed_ranks
from helpers.arrays import FLOAT8, as_tuple, map_arguments, randn
from helpers.both_passes import Call
from helpers.cases import CASES
from helpers.checks import assert_same_bits
from helpers.gradients import gradients


@cache
def line(size, device="cpu"):
    return DeviceMesh.from_group(distributed_ranks.group_of(size) or dist.group.WORLD, device)


@cache
def square():
    return init_device_mesh("cpu", (2, 2))


def spread(tensor, mesh, *placements):
    """Without communication. By default every rank holds it whole."""
    placements = placements or [Replicate()] * mesh.ndim
    shards = [Replicate() if each.is_partial() else each for each in placements]
    local = distribute_tensor(tensor.clone(), mesh, shards, src_data_rank=None).to_local()
    for axis, placement in enumerate(placements):
        local = local / mesh.size(axis) if placement.is_partial() else local
    stride = tensor.contiguous().stride()
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=tensor.shape, stride=stride)


def whole(tensor):
    """gloo cannot send float8."""
    return (tensor.float() if tensor.dtype == FLOAT8 else tensor).full_tensor().to(tensor.dtype)


def assert_agree(found, expected, label=None):
    """Sums may be in another order."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
        if ours.is_floating_point():
            ours, theirs = ours.float(), theirs.float()
        largest = float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        room = 2e-5 * max(largest, 1) if theirs.is_floating_point() else 0
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=room, equal_nan=True, msg=lambda text: f"{label}: {text}"
        )


def named_arguments(call):
    return dict(enumerate(call.args)) | call.kwargs


def compare(call, expected, mesh, placements):
    """Returns the results as DTensors, or None if an array that is updated cannot be placed so."""
    case, label = call.case, (call, placements)
    given = {
        key: spread(value, mesh, *placements.get(key, ())) if torch.is_tensor(value) else value
        for key, value in named_arguments(call).items()
    }
    args, kwargs = [given[key] for key in range(len(call.args))], {key: given[key] for key in call.kwargs}
    try:
        results = as_tuple(case.function(*args, **kwargs))
    except ValueError as error:
        if "written in place" not in str(error):
            raise
        updated = [position for position in case.updates if args[position] is not None]
        assert any(position in placements for position in updated), label
        assert_agree([whole(args[i]) for i in updated], [call.args[i] for i in updated], label)
        return None
    found = [each for each in results if each is not None]
    if call.has_gradients:
        found += gradients(case.function, args, kwargs, [spread(change, mesh) for change in call.changes])
    assert_agree(list(map(whole, found)), [each for each in expected if each is not None], label)
    return results


def seeded_call(name, build):
    torch.manual_seed(0)
    case = next(case for case in CASES if case.name == name)
    if isinstance(build, int):
        call = Call.of(CASES[build], "cpu", torch.float32)
    else:
        call = Call(case, *build(lambda *shape: randn(*shape, device="cpu"), torch.tensor))
    expected = call.run()
    call.case.assert_right(expected[: len(call.changes) or None], call.args, call.kwargs, atol=2e-5)
    return call, expected


def axes_that_stay_split(rank, size, name, build):
    """Shards each axis of the first argument in turn, or of the updated ones, and checks every result."""
    call, expected = seeded_call(name, build)
    leaders, kept = call.case.updates or (0,), []
    for axis in range(call.args[leaders[0]].ndim):
        results = compare(call, expected, line(size), {position: [Shard(axis)] for position in leaders})
        if results and results[0].placements[0].is_shard():
            kept.append(axis)
    return kept


def random_placements(random, tensor, mesh):
    options = [Replicate(), *map(Shard, range(tensor.ndim))]
    options += [Partial()] if tensor.dtype == torch.float32 else []
    return [random.choice(options) for _ in range(mesh.ndim)]


def under_random_placements(rank, size, name, seeds):
    """Returns each first result's placements."""
    found = []
    for seed in seeds:
        torch.manual_seed(seed)
        random, mesh = Random(seed), square()
        call = Call.varied(name, random, "cpu", dtype=torch.float32)
        # Shares of a 16-bit gradient are rounded before they are added.
        call = Call(call.case, *map_arguments(_widened, call.args, call.kwargs))
        arrays = {key: value for key, value in named_arguments(call).items() if torch.is_tensor(value)}
        placements = {
            key: random_placements(random, value, mesh)
            for key, value in arrays.items()
            if value.dtype != FLOAT8 and value.numel() and random.random() < 0.7
        }
        expected = call.run()
        while not (results := compare(call, expected, mesh, placements)):
            again = random_placements(random, arrays[call.case.updates[0]], mesh)
            placements |= dict.fromkeys(call.case.updates, again)
        found.append(results[0].placements)
    return found


def _widened(value):
    is_narrow = torch.is_tensor(value) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_narrow else value


def without_communication(rank, size, device):
    """Returns the placements of the gradients of a norm over rows, then of attention over heads."""
    torch.manual_seed(0)
    mesh, placements = line(size, device), []
    x, weight, q, k, sinks = (
        randn(*shape, device=device) for shape in [(2, 6, 16), (16,), (2, 6, 4, 16), (2, 6, 1, 16), (4,)]
    )
    for function, arrays, given in [
        (sk.rms_norm, [x, weight], [Shard(1), Replicate()]),
        (
            lambda q, k, sinks: sk.attention(q, k, k, sinks=sinks, causal=True),
            [q, k, sinks],
            [Shard(2), Replicate(), Shard(0)],
        ),
    ]:
        expected = function(*arrays), *gradients(function, arrays, {}, [arrays[0]])
        shards = [spread(array, mesh, each) for array, each in zip(arrays, given, strict=True)]
        with CommDebugMode() as communication:
            found = function(*shards), *gradients(function, shards, {}, [shards[0]])
        assert communication.get_total_counts() == 0
        # gloo gathers only on the CPU.
        on_cpu = [DTensor.from_local(each.to_local().cpu(), line(size), each.placements) for each in found]
        assert_agree(list(map(whole, on_cpu)), [each.cpu() for each in expected])
        placements.append([each.placements[0] for each in found[1:]])
    return placements


def grouped_heads(rank, size):
    """Returns the result's placements for each number of query and key heads."""
    placements = {}
    for heads, key_heads in [(8, 4), (8, 2), (8, 1), (6, 3), (6, 6)]:
        torch.manual_seed(0)
        q, k = torch.randn(1, 3, heads, 8), torch.randn(1, 3, key_heads, 8)
        call = Call(next(case for case in CASES if case.name == "attention"), [q, k, -k], {})
        (out,) = compare(call, call.run(), square(), {0: [Shard(2), Shard(2)]})
        placements[heads, key_heads] = out.placements
    return placements


def fresh_seeds(rank, size, generators_agree):
    """Attention's result is its dropout's pattern. Returns this rank's shards of it and of some tokens."""
    torch.manual_seed(0 if generators_agree else rank)
    mesh = square()
    q, v = (
        spread(each[None, :, None].repeat(1, 1, 2, 1), mesh, Replicate(), Shard(2))
        for each in (torch.zeros(32, 32), torch.eye(32))
    )
    out = sk.attention(q, q, v.requires_grad_(), dropout=0.5)
    assert out.placements == v.placements
    (gradient,) = torch.autograd.grad(out, v, v.detach())
    assert torch.equal(gradient.to_local().transpose(1, 3), out.to_local())
    tokens = sk.sample(spread(torch.zeros(8, 10000), mesh, Replicate(), Shard(0)))
    return out.to_local().tolist(), tokens.to_local().tolist()


def writing_in_place(rank, size):
    torch.manual_seed(0)
    x, weight, mesh = torch.randn(5, 8), torch.randn(8), line(size)
    rows, scale = spread(x, mesh, Shard(0)), spread(x, mesh, Shard(0)).requires_grad_()
    product = (rows * scale).sum()
    assert sk.rms_norm(rows, spread(weight, mesh), out=rows) is rows
    assert_same_bits(whole(rows), sk.rms_norm(x, weight))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    for given, placement in [(Shard(1), Shard(0)), (Shard(0), Replicate())]:
        out = spread(torch.full_like(x, torch.nan), mesh, placement)
        sk.rms_norm(spread(x, mesh, given), out=out)
        assert_same_bits(whole(out), sk.rms_norm(x))
    with pytest.raises(NotImplementedError, match="a call that writes in place has none"):
        sk.rms_norm(scale, out=rows)
    return whole(rows).shape


def plain_companions(rank, size):
    """Lists, lengths, masks and angles need not be DTensors."""
    torch.manual_seed(0)
    q, angles, mask, mesh = torch.randn(2, 4, 2, 8), torch.randn(2, 4, 4), torch.randn(2, 2, 4, 4), line(size)

    def attend(q, mask, slopes):
        q, _ = sk.rope(q, None, angles.cos(), angles.sin())
        return sk.attention(q, q, q, mask=mask, kv_lens=[4, 2], q_lens=torch.tensor([3, 4]), sinks=slopes)

    arrays = [q, mask, torch.randn(2)]
    expected = attend(*arrays), *gradients(attend, arrays, {}, [q])
    for axis in (0, 2):
        shards = [spread(q, mesh, Shard(axis)), *arrays[1:]]
        out, (of_q, *others) = attend(*shards), gradients(attend, shards, {}, shards[:1])
        assert out.placements == (Shard(axis),)
        assert_agree([whole(out), whole(of_q), *others], expected)
    with implicit_replication():
        assert_same_bits(whole(sk.rms_norm(shards[0], q[0, 0, 0])), sk.rms_norm(q, q[0, 0, 0]))
    return True


def refusals(rank, size):
    mesh, x, messages = line(size), torch.ones(4, 8), []
    rows, other_mesh = spread(x, mesh, Shard(0)), line(4)
    for mistake in [
        lambda: sk.rms_norm(rows, x[0]),
        lambda: sk.rms_norm(x, spread(x[0], mesh)),
        lambda: sk.rms_norm(rows, out=x),
        lambda: sk.rms_norm(rows, spread(x[0], other_mesh)),
        lambda: sk.rms_norm(rows, out=spread(x, mesh, Shard(1))),
        lambda: sk.rms_norm(rows, out=spread(x, mesh, Partial())),
        lambda: sk.sample(rows, top_p=[0.5, 0.5, 0.5, 7.0]),
        lambda: sk.sample(rows, top_p=torch.ones(2)),
        lambda: sk.Sampler(4).sample(rows),
    ]:
        with pytest.raises((TypeError, ValueError)) as error:
            mistake()
        messages.append(re.split("[;,] | placements", str(error.value))[0])
    return messages


def compiled(rank, size):
    def block(x, weight, q):
        heads = sk.rms_norm(x, weight).view(q.shape).redistribute(placements=[Shard(2)])
        return sk.attention(q, heads, heads, kv_lens=[3, 5])

    def step(x, state, taps):
        return sk.causal_conv1d_update(x, state, taps), sk.sample(x, temperature=1e-4)

    torch.manual_seed(0)
    mesh, arrays = line(size), [torch.randn(2, 5, 16), torch.randn(16), torch.randn(2, 5, 2, 8)]
    shards = [
        spread(x, mesh, each) for x, each in zip(arrays, [Shard(1), Replicate(), Shard(2)], strict=True)
    ]
    program = torch.compile(block, fullgraph=True, backend="aot_eager")
    found, expected = ((f(*shards), *gradients(f, shards, {}, shards[2:])) for f in (program, block))
    assert_agree(list(map(whole, found)), list(map(whole, expected)))

    norm = torch.compile(sk.rms_norm, fullgraph=True, dynamic=True, backend="eager")
    assert_same_bits(whole(norm(*shards[:2])), sk.rms_norm(*arrays[:2]))

    arrays = torch.randn(2, 4), torch.randn(2, 4, 3), torch.randn(4, 4)
    shards = [spread(x, mesh, each) for x, each in zip(arrays, [Shard(0), Shard(1), Shard(0)], strict=True)]
    found = torch.compile(step, fullgraph=True, backend="aot_eager")(*shards)
    assert_agree(list(map(whole, [*found, *shards])), [*step(*arrays), *arrays])
    return [each.placements[0] for each in found]
