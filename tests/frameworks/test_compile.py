"""torch.compile, and the operators beneath it."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.fx.experimental import _config as symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import surekern as sk
from helpers.arrays import FLOAT8, Poisoned, randn
from helpers.cases import WITH_GRADIENTS, every_case, every_case_with_gradients, grown, of_arrays
from helpers.checks import assert_same_bits
from helpers.gradients import CONSTANTS, gradients, random_like
from helpers.programs import run_python

with_and_without_out = pytest.mark.parametrize("with_out", [False, True], ids=["returned", "out"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def outs_for(case, results, with_out):
    return case.out_keywords([Poisoned(result).array for result in results]) if with_out else {}


def assert_as_eager(compiled, function, arrays, outs):
    """In the results, and in what becomes of the arguments."""
    eager_arrays = [array.clone() for array in arrays]
    results = compiled(arrays, **outs)
    assert_same_bits(results, function(eager_arrays))
    assert_same_bits(tuple(arrays), tuple(eager_arrays))
    given = [out for value in outs.values() for out in (value if isinstance(value, tuple) else [value])]
    assert all(result is out for result, out in zip(results, given, strict=False))


@every_case
@with_and_without_out
@symbolic_shapes.patch(use_duck_shape=False)  # which would tie sizes that are equal by chance
def test_every_function_compiles_whole_and_for_any_size(case, with_out, device):
    function, arrays = of_arrays(case, *case.arguments(device))
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for number, resize in enumerate([torch.clone, grown]):
        inputs = list(map(resize, arrays))
        outs = outs_for(case, function([array.clone() for array in inputs]), with_out)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_as_eager(compiled, function, inputs, outs)


@every_case
@with_and_without_out
def test_every_function_replays_under_reduce_overhead(case, with_out, cuda):
    function, arrays = of_arrays(case, *case.arguments(cuda))
    outs = outs_for(case, function([array.clone() for array in arrays]), with_out)
    # PyTorch records a graph that writes to its arguments only if their addresses are marked as fixed.
    for array in torch.utils._pytree.tree_leaves((arrays, outs)):
        torch._dynamo.mark_static_address(array)
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        for array, new in zip(arrays, of_arrays(case, *case.arguments(cuda))[1], strict=True):
            array.copy_(new)
        assert_as_eager(compiled, function, arrays, outs)
    assert_replayed(lambda: compiled(arrays, **outs))


def assert_replayed(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    assert not [event.name for event in profile.events() if event.name.startswith("_surekern::")]
    assert counters["inductor"]["cudagraph_skips"] == 0


@every_case_with_gradients
def test_compiled_gradients_have_the_same_bits(case, device):
    args, kwargs = case.arguments(device)
    changes = random_like(case.call(args, kwargs))
    mode = "reduce-overhead" if device == "cuda" else None
    compiled = torch.compile(case.function, fullgraph=True, dynamic=True, mode=mode)
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        found = gradients(compiled, args, kwargs, changes)
        assert_same_bits(found, gradients(case.function, args, kwargs, changes))


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "_surekern":
            self.calls.append((operator, [x.detach().clone() if torch.is_tensor(x) else x for x in args]))
        return operator(*args, **(kwargs or {}))


@every_case
def test_opcheck_passes_for_every_operator(case, device):
    args, kwargs = case.arguments(device, torch.float32)
    results = case.call(args, kwargs)
    with OperatorCalls() as seen:
        if case in WITH_GRADIENTS:
            gradients(case.function, args, kwargs, random_like(results))
        else:
            case.call(args, kwargs)
        case.function(*args, **kwargs, **case.out_keywords(results))
    assert len(seen.calls) == 2 + (case in WITH_GRADIENTS)
    if case in WITH_GRADIENTS:
        forward, arguments = seen.calls[0]
        # The dispatcher drops last arguments that have their defaults.
        for parameter, value in zip(forward._schema.arguments, arguments, strict=False):
            if torch.is_tensor(value) and value.is_floating_point() and parameter.name not in CONSTANTS:
                value.requires_grad_()
    for operator, arguments in seen.calls:
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        # PyTorch's check of the schema has no way to compare float8 tensors.
        if not any(torch.is_tensor(value) and value.dtype == FLOAT8 for value in (*arguments, *results)):
            checks.append("test_schema")
        assert set(torch.library.opcheck(operator, arguments, test_utils=checks).values()) == {"SUCCESS"}


def test_calls_compile_among_other_work_with_their_gradients(device):
    def loss(x, weight):
        y = sk.causal_conv1d(sk.rms_norm(x * 2, weight[:, 0]).mT, weight).mT.unflatten(-1, (2, -1))
        return sk.attention(y, y, y, causal=True)[:, -1].sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for number, length in enumerate([20, 37]):
        leaves = [randn(*shape, device=device).requires_grad_() for shape in ((3, length, 32), (32, 4))]
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = torch.autograd.grad(compiled(*leaves), leaves)
        assert_same_bits(found, torch.autograd.grad(loss(*leaves), leaves))


def test_a_norm_may_write_over_its_inputs(device):
    def step(x, residual, weight):
        sk.add_rms_norm(x, residual, weight, out=x, residual_out=residual)
        return sk.rms_norm(x[:, :16], out=x[:, :16])

    arrays = [randn(*shape, device=device) for shape in ((5, 64), (5, 64), (64,))]
    eager = [array.clone() for array in arrays]
    assert_same_bits(torch.compile(step, fullgraph=True, dynamic=True)(*arrays), step(*eager))
    assert_same_bits(tuple(arrays), tuple(eager))


def test_compiling_may_be_the_first_use():
    code = """
        import torch, surekern as sk
        x = torch.randn(3, 8)
        compiled = torch.compile(sk.rms_norm, fullgraph=True, backend="aot_eager")
        print(torch.equal(compiled(x), sk.rms_norm(x)))
    """
    assert run_python(code) == "True"


def test_a_wrong_argument_gets_the_eager_error(device):
    x = randn(3, 8, device=device)
    with pytest.raises(ValueError, match=r"rms_norm: weight has shape \(3,\), but x's last axis is 8"):
        torch.compile(sk.rms_norm, fullgraph=True, backend="aot_eager")(x, x[:, 0])


WRONG_CONSTANTS = {
    "parameters": {"sinks": [torch.nn.Parameter(torch.ones(()))] * 2},
    "fraction": {"kv_lens": [3.9]},
    "numpy fraction": {"kv_lens": [np.float64(3.9)]},
    "fractional offset": {"q_offset": 1.5},
    "tensor scale": {"scale": torch.tensor(0.5)},
    "text flag": {"causal": "yes"},
}


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("name", WRONG_CONSTANTS)
def test_a_wrong_list_or_number_gets_the_eager_error(name, fullgraph, device):
    q, options = randn(1, 4, 2, 8, device=device), WRONG_CONSTANTS[name]
    for attend in (sk.attention, torch.compile(sk.attention, fullgraph=fullgraph)):
        with pytest.raises(TypeError, match=f"^attention: {next(iter(options))} (holds a value|is) of type"):
            attend(q, q, q, **options)


@pytest.mark.parametrize(
    "options", [{}, {"mode": "reduce-overhead", "dynamic": False}], ids=["default", "graphs"]
)
def test_numpy_scalars_are_numbers(options, device):
    if options and device == "cuda":
        pytest.xfail("Inductor hands a CUDA graph a None beside the result of .item(), and then refuses it")

    def attend(q, left, offset):
        scale = 1 / np.sqrt(q.shape[-1])
        return sk.attention(q, q, q, scale=scale, softcap=1 / np.sqrt(8), window=(left, 0), q_offset=offset)

    compiled = torch.compile(attend, fullgraph=True, **options)
    for size, left in [(8, 1), (8, 1), (8, 1), (8, 2), (16, 3), (24, 3), (24, 3), (24, 0), (32, 0)]:
        arguments = randn(1, 4, 2, size, device=device), np.int64(left), np.int32(left - 1)
        assert_same_bits(compiled(*arguments), attend(*arguments))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize(
    "form", [float, np.float64, lambda number: [number, 1]], ids=["float", "numpy", "list"]
)
def test_a_setting_may_change_more_often_than_dynamo_would_compile(form, mode, device):
    logits, compiled = (
        randn(2, 50, device=device),
        torch.compile(sk.filtered_probs, fullgraph=True, mode=mode),
    )
    for tenths in range(1, 13):
        settings = {"temperature": form(tenths / 10), "top_k": 20 + tenths}
        assert_same_bits(compiled(logits, **settings), sk.filtered_probs(logits, **settings))


def late_copy(array, stream):
    """A copy that `stream` will write some time from now."""
    late = torch.zeros_like(array)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(400_000_000)
        return late.copy_(array)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_call_obeys_our_stream_context(mode, cuda):
    x, side = randn(8, 64, device=cuda), torch.cuda.Stream()
    args, changes = [x, randn(64, device=cuda)], random_like(x)
    expected = sk.rms_norm(*args), *gradients(sk.rms_norm, args, {}, changes)
    compiled = torch.compile(sk.rms_norm, mode=mode)
    for _ in range(3):
        compiled(*args)
    for _ in range(3):  # the first compiles, which outlasts the delay
        with sk.stream(side):
            y = compiled(late_copy(x, side), args[1])
            found = gradients(compiled, [late_copy(x, side), args[1]], {}, changes)
        torch.cuda.synchronize()
        assert_same_bits((y, *found), expected)


def test_so_does_one_whose_function_enters_it(cuda):
    def normalise(x):
        with sk.stream(side):
            return sk.rms_norm(x)

    x, side, compiled = randn(8, 64, device=cuda), torch.cuda.Stream(), torch.compile(normalise)
    for _ in range(2):
        y = compiled(late_copy(x, side))
        torch.cuda.synchronize()
        assert_same_bits(y, sk.rms_norm(x))


def test_a_whole_program_refuses_our_stream_context(cuda):
    x = randn(8, 64, device=cuda)
    programs = [torch.compile(sk.rms_norm, fullgraph=True), make_fx(lambda x: sk.rms_norm(x))(x)]
    for program in programs:
        program(x)
        with (
            sk.stream(torch.cuda.Stream()),
            pytest.raises(RuntimeError, match=r"use torch\.cuda\.stream around"),
        ):
            program(x)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_forward_mode_raises_when_compiled(fullgraph, device):
    compiled = torch.compile(
        lambda x: torch.func.jvp(sk.rms_norm, (x,), (x,)), fullgraph=fullgraph, backend="aot_eager"
    )
    with pytest.raises(RuntimeError, match="surekern has no forward mode"):
        compiled(randn(3, 8, device=device))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_sampling_takes_lists_steps_and_no_seed(mode, device):
    if (mode, device) == ("reduce-overhead", "cpu"):
        pytest.skip("the mode changes nothing on a CPU")
    logits = torch.zeros(2, 100000, device=device, requires_grad=True)
    compiled = torch.compile(sk.sample, fullgraph=True, mode=mode)
    for step in [*range(10), 3, 3]:  # more than Dynamo would compile separately
        settings = {"top_p": [0.5, 0.9], "seed": [2**64 - 1, 3], "step": step, "logprobs": "raw"}
        assert_same_bits(compiled(logits, **settings), sk.sample(logits, **settings))
    assert len({tuple(compiled(logits).tolist()) for _ in range(4)}) == 4


def test_dropout_without_a_seed_has_one_pattern_in_both_passes(device):
    q, v = (x.to(device)[None, :, None] for x in (torch.zeros(32, 32), torch.eye(32)))
    compiled = torch.compile(lambda v: sk.attention(q, q, v, dropout=0.5), fullgraph=True)
    outs = [compiled(v.requires_grad_()) for _ in range(2)]
    assert not torch.equal(*outs)
    for out in outs:
        assert torch.equal(torch.autograd.grad(out, v, v.detach())[0].transpose(1, 3), out)


def test_a_samplers_draws_are_all_kept_and_in_order(device):
    def draws(sampler, logits, slots, out):
        late = logits * 2
        first = sampler.sample(late, slots)
        sampler.sample(logits, slots)
        return sampler.sample(logits, slots, out=out), *sampler.sample(logits, slots, logprobs="raw"), first

    compiled = torch.compile(draws, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None)
    logits, slots = randn(2, 50000, device=device), torch.tensor([3, 1], device=device)
    out = torch.zeros(2, dtype=torch.int32, device=device)
    torch._dynamo.mark_static_address(out)
    for seed in range(3):  # a later sampler must not be taken for an earlier one
        sampler, eager = sk.Sampler(4, device), sk.Sampler(4, device)
        for each in (sampler, eager):
            each.setup([1, 3], seed=[seed, 9], top_p=0.9, top_p_decay=0.9)
        for _ in range(3):
            assert_same_bits(compiled(sampler, logits, slots, out), draws(eager, logits, slots, out.clone()))
        assert sampler.inspect([1, 3])["step"].tolist() == [12, 12]
    if device == "cuda":
        assert_replayed(lambda: compiled(sampler, logits, slots, out))
