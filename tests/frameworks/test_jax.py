from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import as_tuple, randn, to_numpy
from helpers.cases import (
    CASES,
    WITH_GRADIENTS,
    convert_tensors,
    every_case,
    every_case_with_gradients,
    of_arrays,
)
from helpers.checks import assert_holds_the_bits_of
from helpers.gradients import gradients, leaves_of, random_like
from helpers.programs import run_python
from surekern._operation import OPERATIONS

jax = pytest.importorskip("jax", reason="the jax extra is not installed")


@pytest.fixture
def to_jax(device):
    try:
        target = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("JAX sees no GPU")
    return lambda tensor: jax.device_put(to_numpy(tensor), target)


def assert_as_with_torch(results, expected):
    for result, tensor in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert isinstance(result, jax.Array)
        assert next(iter(result.devices())).platform == ("gpu" if tensor.is_cuda else "cpu")
        assert_holds_the_bits_of(np.asarray(result), tensor.int() if tensor.dtype == torch.int64 else tensor)


def of_leaves(function, args, kwargs, to_jax):
    """`function` of the arguments that have a gradient, and those."""
    leaves = leaves_of(args, kwargs)
    arrays, keywords = convert_tensors(to_jax, args, kwargs)

    def call(*values):
        given = dict(zip(leaves, values, strict=True))
        positional = [given.get(position, value) for position, value in enumerate(arrays)]
        return as_tuple(function(*positional, **{name: given.get(name, v) for name, v in keywords.items()}))

    return call, [to_jax(leaf) for leaf in leaves.values()]


def counting_launches(name):
    (operation,) = [each for each in OPERATIONS if each.name == name]
    return mock.patch.object(operation, "function", Counted(operation.function))


class Counted:
    def __init__(self, function):
        self.function, self.launches = function, 0

    def run(self, stream, allocate, arguments):
        self.launches += allocate is not None  # else it only checks shapes
        return self.function.run(stream, allocate, arguments)


def test_a_call_among_other_work_under_jit(to_jax, device, dtype):
    jitted = jax.jit(lambda x, weight: -sk.rms_norm(x * 2, weight, eps=1e-3))
    for _ in range(4):  # later calls may replay a command buffer
        x, weight = randn(5, 200, device=device, dtype=dtype), randn(200, device=device)
        assert_as_with_torch(jitted(to_jax(x), to_jax(weight)), -sk.rms_norm(x * 2, weight, eps=1e-3))


@every_case
@pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])
def test_every_function_gives_pytorchs_bits_and_leaves_its_inputs(case, jit, to_jax, device):
    args, kwargs = case.arguments(device)
    function, tensors = of_arrays(case, args, kwargs)
    arrays = list(map(to_jax, tensors))
    assert_as_with_torch((jax.jit(function) if jit else function)(arrays), case.call(args, kwargs))
    assert_as_with_torch(tuple(arrays), tuple(tensors))


@every_case
@pytest.mark.parametrize("mapped", ["first", "all"])
def test_vmap_equals_a_loop(case, mapped, to_jax, device):
    calls = [case.arguments(device) for _ in range(3)]
    function, shared = of_arrays(case, *calls[0])
    count = 1 if mapped == "first" else len(shared)
    rows = [of_arrays(case, *call)[1][:count] + shared[count:] for call in calls]
    arrays = [torch.stack(column, -1) for column in list(zip(*rows, strict=True))[:count]] + shared[count:]
    axes = [-1] * count + [None] * (len(shared) - count)
    found = jax.vmap(function, (axes,))(list(map(to_jax, arrays)))
    expected = [function([tensor.clone() for tensor in row]) for row in rows]
    assert_as_with_torch(found, tuple(map(torch.stack, zip(*expected, strict=True))))


@pytest.mark.parametrize("case", [case for case in CASES if case.updates], ids=lambda case: case.name)
def test_a_scan_over_layers_keeps_each_ones_state(case, to_jax, device):
    layers = [of_arrays(case, *case.arguments(device)) for _ in range(3)]
    function, rows = layers[0][0], [arrays for _, arrays in layers]
    stacked = [to_jax(torch.stack(column)) for column in zip(*rows, strict=True)]
    _, found = jax.lax.scan(lambda _, arrays: (None, function(arrays)), None, stacked)
    assert_as_with_torch(found, tuple(map(torch.stack, zip(*map(function, rows), strict=True))))


def test_vmap_over_the_rows_of_a_norm_is_one_launch(to_jax, device):
    x, weight = randn(3, 4, 32, device=device), randn(32, device=device)
    with counting_launches("rms_norm") as kernel:
        y = jax.vmap(jax.vmap(partial(sk.rms_norm, weight=to_jax(weight))))(to_jax(x)).block_until_ready()
    assert kernel.launches == 1
    assert_as_with_torch(y, sk.rms_norm(x, weight))
    deepest = x.view(3, 2, 2, 1, 1, 1, 1, 1, 32)
    assert_as_with_torch(jax.vmap(sk.rms_norm)(to_jax(deepest)), sk.rms_norm(x).view_as(deepest))


@every_case_with_gradients
@pytest.mark.parametrize("how", ["eager", "jit", "checkpoint", "last result"])
def test_gradients_have_pytorchs_bits(case, how, to_jax, device):
    args, kwargs = case.arguments(device)
    changes = random_like(case.call(args, kwargs))
    function, leaves = of_leaves(case.function, args, kwargs, to_jax)
    unused = len(changes) - 1 if how == "last result" else 0

    def find(leaves, changes):
        wrapped = jax.checkpoint(function) if how == "checkpoint" else function
        return jax.vjp(lambda *values: wrapped(*values)[unused:], *leaves)[1](changes)

    found = (find if how == "eager" else jax.jit(find))(leaves, tuple(map(to_jax, changes[unused:])))
    assert_as_with_torch(found, gradients(case.function, args, kwargs, [None] * unused + changes[unused:]))


@every_case_with_gradients
def test_grad_and_vmap_compose_either_way(case, to_jax, device):
    args, kwargs = case.arguments(device, torch.float32)
    function, (_, *shared) = of_leaves(case.function, args, kwargs, to_jax)
    firsts = randn(2, *args[0].shape, device=device)
    changes = random_like(case.call(args, kwargs))
    changes[1:] = [None] * len(changes[1:])
    each = [gradients(case.function, [first, *args[1:]], kwargs, changes) for first in firsts]
    expected = tuple(map(torch.stack, zip(*each, strict=True)))

    def loss(first, shared):
        return (function(first, *shared)[0] * to_jax(changes[0])).sum()

    total = jax.grad(lambda *leaves: jax.vmap(loss, (0, None))(*leaves).sum(), (0, 1))
    # JAX itself makes the zeros for an input that the loss does not reach, on its default device.
    with jax.default_device(jax.devices(device)[0]):
        of_first, of_shared = jax.vmap(jax.grad(loss, (0, 1)), (0, None))(to_jax(firsts), shared)
        assert_as_with_torch((of_first, *of_shared), expected)
        of_first, of_shared = total(to_jax(firsts), shared)
    assert_as_with_torch((of_first, *of_shared), (expected[0], *(value.sum(0) for value in expected[1:])))


def test_gradients_pass_through_a_scan_with_lists_and_a_float32_residual(to_jax, device):
    tensors = randn(2, 9, 32, device=device, dtype=torch.bfloat16), randn(2, 9, 32, device=device)
    weights, lengths = randn(3, 32, device=device), [9, 4]

    def layer(state, weight):
        y, total = sk.add_rms_norm(*state, weight)
        q = y.reshape(2, 9, 1, 32)
        return (sk.attention(q, q[:, ::3], q[:, 1::3], q_lens=lengths).reshape(y.shape), total), None

    def looped(x, residual, weights):
        for weight in weights:
            (x, residual), _ = layer((x, residual), weight)
        return x, residual

    changes = random_like(tensors)
    expected = gradients(looped, [*tensors, weights], {}, changes)
    _, backward = jax.vjp(lambda *a: jax.lax.scan(layer, a[:2], a[2])[0], *map(to_jax, (*tensors, weights)))
    lengths[1] = 9  # too late to count
    assert_as_with_torch(backward(tuple(map(to_jax, changes))), expected)


@every_case
def test_a_gradient_that_is_not_offered_raises(case, to_jax, device):
    function, tensors = of_arrays(case, *case.arguments(device, torch.float32))
    first, *others = map(to_jax, tensors)
    gradient = jax.grad(lambda x: sum(result.astype(x.dtype).sum() ** 2 for result in function([x, *others])))
    if case.name in ("sample", "verify_draft"):  # tokens have no gradient to lose
        assert not gradient(first).any()
    elif case in WITH_GRADIENTS:
        with pytest.raises(NotImplementedError, match=f"^{case.name}: .* no second derivative"):
            jax.grad(lambda x: gradient(x).sum())(first)
        with pytest.raises(TypeError, match="forward-mode"):
            jax.jvp(lambda x: function([x, *others]), (first,), (first,))
    else:
        with pytest.raises(NotImplementedError, match=f"^{case.name}: a gradient is needed"):
            gradient(first)


def test_slopes_or_a_float8_result_have_no_gradient(to_jax, device):
    q, slopes = to_jax(randn(1, 4, 2, 16, device=device)), to_jax(randn(2, device=device))
    loss = jax.jit(lambda q, slopes: sk.attention(q, q, q, alibi_slopes=slopes).sum())
    assert jax.grad(loss)(q, slopes).any()
    with pytest.raises(
        NotImplementedError, match=r"^attention: a gradient is needed, but alibi_slopes has none"
    ):
        jax.grad(loss, 1)(q, slopes)
    with pytest.raises(NotImplementedError, match="but a float8_e4m3fn result has none"):
        jax.grad(lambda x: sk.rms_norm(x, out_scale=0.1).astype(x.dtype).sum())(q)


@pytest.mark.parametrize("case", [case for case in CASES if case.updates], ids=lambda case: case.name)
def test_a_donated_state_or_cache_is_updated_in_place(case, to_jax, device):
    args, kwargs = case.arguments(device)
    arrays, keywords = convert_tensors(lambda tensor: to_jax(tensor).copy(), args, kwargs)
    addresses = {arrays[position].unsafe_buffer_pointer() for position in case.updates}
    results = jax.jit(partial(case.function, **keywords), donate_argnums=case.updates)(*arrays)
    assert_as_with_torch(results, case.call(args, kwargs))
    assert {result.unsafe_buffer_pointer() for result in results[-len(case.updates) :]} == addresses


@every_case
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_command_buffer_replays_with_new_contents(case, to_jax, device):
    function, _ = of_arrays(case, *case.arguments(device))
    jitted = jax.jit(function, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    # XLA captures anew for each set of addresses, and which it gets depends on when its threads free memory.
    calls = [case.arguments(device) for _ in range(24)]
    expected = [case.call(*call) for call in calls]
    with counting_launches(case.name) as kernel:
        for call, wanted in zip(calls, expected, strict=True):
            assert_as_with_torch(jitted(list(map(to_jax, of_arrays(case, *call)[1]))), wanted)
    replays = len(calls) - kernel.launches
    assert 7 <= replays < len(calls)


def test_shard_map_sums_the_gradient_of_a_shared_weight():
    code = """
        import jax, numpy as np, surekern as sk
        from jax.sharding import AxisType, PartitionSpec as P
        x, weight = np.random.default_rng(0).normal(size=(2, 32, 32)).astype("float32")
        mesh = jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Auto,))
        sharded = jax.shard_map(sk.rms_norm, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
        found = [
            jax.jit(jax.value_and_grad(lambda *a: (norm(*a) ** 3).sum(), (0, 1)))(x, weight[0])
            for norm in (sharded, sk.rms_norm)
        ]
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4), *found)
        np.testing.assert_array_equal(sharded(x, weight[0]), sk.rms_norm(x, weight[0]))
        print(len(found[0][1][0].sharding.device_set))
    """
    assert run_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2") == "2"


def test_settings_may_be_lists_and_64_bit_numbers(to_jax, device):
    logits = torch.zeros(2, 100000, device=device)
    settings = {"top_p": [0.5, 0.9], "seed": [2**64 - 1, 2**40], "step": 2**33}
    assert_as_with_torch(sk.sample(to_jax(logits), **settings), sk.sample(logits, **settings))
    assert sk.sample(to_jax(logits)).tolist() != sk.sample(to_jax(logits)).tolist()


def test_numpy_seeds_keep_their_64_bits():
    logits, seeds = np.zeros((2, 100000), np.float32), np.array([[2**40 + 5, 0], [-3, 0]])[:, 0]
    on_cpu = jax.device_put(logits, jax.devices("cpu")[0])
    for settings in ({"seed": seeds}, {"seed": 1, "step": np.array(2**35)}):
        assert sk.sample(on_cpu, **settings).tolist() == sk.sample(logits, **settings).tolist()


def test_refusals(to_jax, device):
    x = to_jax(randn(2, 8, device=device))
    with pytest.raises(TypeError, match="weight is traced by JAX, so the first argument must be a JAX array"):
        jax.jit(partial(sk.rms_norm, np.ones((2, 8), np.float32)))(x[0])
    with pytest.raises(ValueError, match=r"weight has shape \(3,\), but x's last axis is 8"):
        jax.jit(sk.rms_norm)(x, x[0, :3])
    with pytest.raises(TypeError, match=r"eps is of type \S*ArrayImpl, but must be a number"):
        sk.rms_norm(x, eps=x[0, 0])
    with pytest.raises(ValueError, match=r"top_p\[1\] is 2"):
        jax.jit(lambda x: sk.sample(x, top_p=[0.5, 2], seed=1))(x)
    for frozen in (lambda: jax.jit(sk.sample)(x), jax.jit(lambda: sk.sample(x))):
        with pytest.raises(ValueError, match="seed is None"):
            frozen()
    for first in (x, np.ones((2, 8), np.float32)):
        with pytest.raises(ValueError, match="out cannot be written, because JAX arrays are immutable"):
            sk.rms_norm(first, out=x)
    with pytest.raises(ValueError, match="pass return_state=True"):
        sk.causal_conv1d_update(x, x[..., None], x.T)


def test_a_fresh_seed_is_not_shared_under_vmap(to_jax, device):
    rows, sampler = to_jax(torch.zeros(6, 1000, device=device)), sk.Sampler(1, device)
    for draw in (sk.sample, lambda _: sk.sample(rows[0]), jax.grad(lambda row: row[sk.sample(row)])):
        with pytest.raises(ValueError, match=r"seed is None, .* jax\.vmap"):
            jax.vmap(draw)(rows)
    sampler.setup([0])
    with pytest.raises(TypeError, match="a sampler changes its own state"):
        jax.vmap(lambda _: sampler.sample(rows[:1]))(rows)
    assert jax.grad(lambda row: row[sk.sample(row)])(rows[0]).sum() == 1


def test_dropout_without_a_seed_has_one_pattern_in_both_passes(to_jax, device):
    q, v = (to_jax(x.to(device)[None, :, None]) for x in (torch.zeros(32, 32), torch.eye(32)))
    attend = partial(sk.attention, q, q, dropout=0.5)
    out, backward = jax.vjp(attend, v)
    np.testing.assert_array_equal(backward(v)[0][0, :, 0].T, out[0, :, 0])
    assert (attend(v) != out).any()
    with pytest.raises(ValueError, match="seed is None"):
        jax.jit(attend)(v)


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="weight is a masked array"):
        sk.rms_norm(jax.numpy.ones((2, 8)), np.ma.ones(8, np.float32))


def test_a_sampler_works_eagerly_and_refuses_tracing(to_jax, device):
    logits = randn(2, 1000, device=device)
    array = to_jax(logits)
    sampler = sk.Sampler(4, next(iter(array.devices())))
    for seed in (1, 2):
        sampler.setup([3, 1], seed=seed)
        for step in range(3):
            expected = sk.sample(logits, seed=seed, step=step)
            assert sampler.sample(array, [3, 1]).tolist() == expected.tolist()
    with pytest.raises(TypeError, match=r"a sampler changes its own state, so only torch\.compile can"):
        jax.jit(lambda: sampler.sample(array, [3, 1]))()
    if device == "cuda":
        with pytest.raises(ValueError, match="logits is on cuda:0, but the sampler is on cpu"):
            sk.Sampler(4).sample(array)
