"""Compiled calls that write into views leave the same bits as eager ones, and copy no pool."""

from contextlib import contextmanager
from random import Random
from unittest import mock

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import as_tuple, randn
from helpers.cases import CASES, array_arguments, grown
from helpers.checks import assert_same_bits
from surekern._frameworks.torch_tensors import UNSEEN

LAYERS = 3
any_dynamic = pytest.mark.parametrize("dynamic", [None, False, True], ids=["automatic", "static", "dynamic"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@contextmanager
def storages_written():
    """The addresses of those that kernels write meanwhile."""
    addresses, launch = set(), UNSEEN.launch

    def recording(operation, arguments, stream):
        written = [arguments[name] for name in operation.written]
        addresses.update(array.untyped_storage().data_ptr() for array in written if array is not None)
        return launch(operation, arguments, stream)

    with mock.patch.object(UNSEEN, "launch", recording):
        yield addresses


def assert_as_eager(compiled, function, pools, arguments_in, written=()):
    """`arguments_in(pools)` makes the call's arguments. The pools in `written` must be written directly."""
    eager_pools = [pool.clone() for pool in pools]
    expected = function(*arguments_in(eager_pools))
    with storages_written() as addresses:
        results = compiled(*arguments_in(pools))
    assert_same_bits(tuple(pools), tuple(eager_pools))
    assert_same_bits(results, expected)
    assert {pools[number].untyped_storage().data_ptr() for number in written} <= addresses


@any_dynamic
def test_an_update_reaches_its_own_layer(dynamic, device):
    def step(x, pool, weight):
        return sk.causal_conv1d_update(x, pool[1], weight)

    compiled = torch.compile(step, dynamic=dynamic)
    for batch in (2, 4):
        arrays = [randn(*shape, device=device) for shape in ((batch, 8), (3, batch, 8, 3), (8, 4))]
        assert_as_eager(compiled, step, arrays, list, written=[1])


# The pools' leading axes, the views that are made outside the function, and those made inside.
CACHES = {
    "layers": ([(3, 5), (3, 5)], lambda k, v, layer: (k, v), lambda k, v: (k[1], v[1])),
    "unbound": ([(3, 5, 2)], lambda kv, layer: (kv[layer],), lambda kv: kv.unbind(1)),
    "given layers": ([(3, 5), (3, 5)], lambda k, v, layer: (k[layer], v[layer]), lambda *caches: caches),
    "given halves": ([(3, 2, 5)], lambda kv, layer: kv[layer].unbind(0), lambda *caches: caches),
    "given unbound": ([(3, 5, 2)], lambda kv, layer: kv[layer].unbind(1), lambda *caches: caches),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("form", CACHES)
def test_appending_reaches_its_own_layer_without_a_copy(form, dynamic, device):
    shapes, outside, inside = CACHES[form]

    def step(k, v, table, lengths, *views):
        caches = sk.append_kv(k, v, *inside(*views), table, lengths)
        return sk.paged_attention(k, *caches, table, lengths)

    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    pools = [randn(*shape, 4, 2, 8, device=device) for shape in shapes]
    table, lengths = torch.tensor([[3], [1]], device=device), torch.tensor([2, 4], device=device)
    for layer in range(LAYERS):
        k, v = randn(2, 2, 1, 2, 8, device=device)

        def arguments_in(pools, k=k, v=v, layer=layer):
            return k, v, table, lengths, *outside(*pools, layer)

        assert_as_eager(compiled, step, pools, arguments_in, written=range(len(pools)))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_copy_taken_before_an_update_keeps_the_old_state(dynamic, device):
    def step(x, state, weight):
        old = state.clone()
        y = sk.causal_conv1d_update(x, state, weight)
        return y, old * 2

    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    arrays = [randn(*shape, device=device) for shape in ((2, 8), (5, 2, 8, 3), (8, 4))]
    for layer in (2, 4):
        assert_as_eager(compiled, step, arrays, lambda a, layer=layer: (a[0], a[1][layer], a[2]))


class Pool:
    """Arrays of one shape and type in a larger one, and the random views that lead to them."""

    def __init__(self, random, places, rank):
        self.places, self.axis = places, random.randint(0, rank)
        kinds = random.sample(["index", "slice", "transpose"], random.randint(0, 3))
        self.steps, rank = [], rank + 1
        for kind in kinds:
            self.steps.insert(0, (kind, random.randrange(rank), random.randrange(rank)))
            rank += kind == "index"
        self.steps.append(("unbind", self.axis, None))
        self.outside = random.randint(0, len(self.steps))

    def holding(self, arrays):
        """Every layer has the same values."""
        pool = torch.stack([*arrays, arrays[0]], self.axis)
        for kind, axis, other in reversed(self.steps[:-1]):
            if kind == "transpose":
                pool = pool.transpose(axis, other).contiguous()
            else:
                pool = (torch.stack if kind == "index" else torch.cat)([pool] * LAYERS, axis)
        return pool

    def view(self, array, layer, inside):
        for kind, axis, other in self.steps[self.outside :] if inside else self.steps[: self.outside]:
            if kind == "index":
                array = array.select(axis, layer)
            elif kind == "slice":
                size = array.shape[axis] // LAYERS
                array = array.narrow(axis, layer * size, size)
            else:
                array = array.transpose(axis, other) if kind == "transpose" else array.unbind(axis)[:-1]
        return array


MAY_OVERWRITE = {
    "rms_norm",
    "layer_norm",
    "add_rms_norm",
    "add_layer_norm",
    "gated_rms_norm",
    "merge_attention",
    "rope",
    "gated_activation",
    "process_logits",
    "causal_conv1d_update",
    "selective_state_update",
}
MAY_BE_LISTS = {"top_k", "top_p", "seed", "slots", "slots_out", "rewind", "q_lens", "kv_lens", "cu_seqlens"}
MAY_BE_NUMPY = {"eps": np.float64, "softcap": np.float32, "temperature": np.float32, "max_seqlen_q": np.int64}
CHANGING = {"temperature": lambda call: 0.5 + call / 8, "step": lambda call: 7 + call}


def check_random_views(case, random, device):
    args, kwargs = case.arguments(device, torch.float32)
    outs = [torch.zeros_like(result) for result in case.poisoned_outputs(args, kwargs)]
    places = [key for _, key in array_arguments(args, kwargs)]
    arrays = {key: (args if isinstance(key, int) else kwargs)[key] for key in places}
    lists = {key: arrays.pop(key).tolist() for key in places if key in MAY_BE_LISTS and random.random() < 0.5}
    numbers = [key for key in kwargs if key in MAY_BE_NUMPY and key not in places]
    numpy = {key: MAY_BE_NUMPY[key](kwargs[key]) for key in numbers if random.random() < 0.5}
    out_places = [("out", number) for number in range(len(outs))]
    if case.name in MAY_OVERWRITE and random.random() < 0.4 and outs[0].dtype == args[0].dtype:
        out_places[0] = 0
    if case.name == "causal_conv1d" and "slots_out" not in kwargs and random.random() < 0.6:
        out_places[1] = "state"
    arrays = dict(zip(out_places, outs, strict=True)) | arrays
    written = [*out_places, *case.updates]

    groups = {}
    for key, array in arrays.items():
        groups.setdefault((array.shape, array.dtype, random.random() < 0.8), []).append(key)
    pools = [Pool(random, keys, len(shape)) for (shape, *_), keys in groups.items()]

    def function(views, layer, numbers):
        found = {}
        for pool, view in zip(pools, views, strict=True):
            found.update(zip(pool.places, pool.view(view, layer, inside=True), strict=True))
        positional = [found.get(position, value) for position, value in enumerate(args)]
        keywords = {name: found.get(name, numbers.get(name, value)) for name, value in kwargs.items()}
        given = case.out_keywords([found[key] for key in written])
        return as_tuple(case.function(*positional, **keywords, **given))

    compiled = torch.compile(function, fullgraph=True, dynamic=random.choice([None, False, True, True]))
    for call, layer in enumerate(random.sample(range(LAYERS), LAYERS)):
        resize = grown if call == 2 else torch.clone
        numbers = {key: value(call) for key, value in CHANGING.items()} | numpy | lists

        def arguments_in(memory, layer=layer, numbers=numbers):
            return (
                [pool.view(each, layer, inside=False) for pool, each in zip(pools, memory, strict=True)],
                layer,
                numbers,
            )

        memory = [pool.holding([resize(arrays[key]) for key in pool.places]) for pool in pools]
        changed = [number for number, pool in enumerate(pools) if {*pool.places} & {*written}]
        if device == "cuda":  # Inductor may copy an input that is not aligned
            views = arguments_in(memory)[0]
            changed = [n for n in changed if all(view.data_ptr() % 16 == 0 for view in as_tuple(views[n]))]
        assert_as_eager(compiled, function, memory, arguments_in, changed)


# Each compiles up to three times, so only those that update an argument get a second draw.
@pytest.mark.parametrize(
    ("case", "seed"),
    [(case, seed) for case in CASES for seed in range(1 + bool(case.updates))],
    ids=lambda value: getattr(value, "name", None),
)
def test_random_views_lists_and_numbers(case, seed, device):
    check_random_views(case, Random(f"{case.build.__name__} {case.name} {seed}"), device)
