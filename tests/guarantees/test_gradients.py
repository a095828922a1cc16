"""What holds for the gradients of every function in the table of cases that has them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import surekern as sk
from cases import WITH_GRADIENTS, convert_tensors, every_case_with_gradients
from gradients import (
    assert_accurate,
    assert_plain_is_the_reference,
    check_gradients,
    gradients,
    leaves_of,
    our_gradients,
    random_like,
    requiring_gradients,
    with_backward,
)
from support import LAYOUTS, Poisoned, as_tuple, assert_same_bits, beside_unmapped_page, is_poison, randn
from surekern._frameworks import run
from surekern._operation import OPERATIONS


def call_and_changes(case, device, dtype=torch.bfloat16):
    args, kwargs = case.arguments(device, dtype)
    return args, kwargs, random_like(case.call(args, kwargs))


def test_every_backward_pass_has_a_case():
    assert {case.name for case in WITH_GRADIENTS} == {each.name for each in OPERATIONS if each.backward}


@every_case_with_gradients
def test_the_yardstick_computes_the_same_function(case):
    assert_plain_is_the_reference(case.name, *case.arguments("cpu", torch.float32))


@pytest.mark.sanitize
@every_case_with_gradients
def test_are_right(case, device, dtype):
    args, kwargs = case.arguments(device, dtype)
    check_gradients(case.name, *args, **kwargs)


@every_case_with_gradients
@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
def test_any_layout_of_every_array(case, layout, device):
    def moved(operation, inputs, outs):
        move = LAYOUTS[layout]
        outs = [
            result if result is None else move(Poisoned(result).array)
            for result in run(operation, inputs, outs)
        ]
        return run(operation, tuple(convert_tensors(move, inputs, {})[0]), tuple(outs))

    args, kwargs, changes = call_and_changes(case, device)
    with with_backward(moved):
        found = gradients(case.function, args, kwargs, changes)
    assert_accurate(found, case.name, args, kwargs, changes)


@every_case_with_gradients
@pytest.mark.parametrize("at_end", [False, True])
def test_arrays_may_touch_an_unmapped_page(case, at_end):
    def guarded(operation, inputs, outs):
        arrays, _ = convert_tensors(
            lambda x: beside_unmapped_page(x, at_end), (*inputs, *run(operation, inputs, outs)), {}
        )
        return run(operation, tuple(arrays[: len(inputs)]), tuple(arrays[len(inputs) :]))

    call = call_and_changes(case, "cpu")
    with with_backward(guarded):
        found = gradients(case.function, *call)
    assert_same_bits(found, gradients(case.function, *call))


@every_case_with_gradients
def test_a_broadcast_gradient(case, device):
    args, kwargs, (first, *rest) = call_and_changes(case, device)
    changes = [first.new_ones(()).expand_as(first), *rest]
    assert_accurate(our_gradients(case.name, args, kwargs, changes), case.name, args, kwargs, changes)


@every_case_with_gradients
def test_a_wrong_array_is_refused_and_nothing_written(case, device):
    def refusing(operation, inputs, outs):
        results = run(operation, inputs, outs)
        for position, name in enumerate(operation.names):
            outs = [result if result is None else Poisoned(result).array for result in results]
            arrays = [*inputs, *outs]
            if not name.startswith("grad_") or arrays[position] is None:
                continue
            arrays[position] = arrays[position][1:]
            with pytest.raises(ValueError, match=f"^{operation.name}: .*(shape|rows)"):
                run(operation, tuple(arrays[: len(inputs)]), tuple(arrays[len(inputs) :]))
            assert all(out is None or is_poison(out) for out in outs)
        return results

    with with_backward(refusing):
        gradients(case.function, *call_and_changes(case, device))


@every_case_with_gradients
def test_any_number_of_threads_gives_the_same_bits(case, device):
    calls = [call_and_changes(case, device) for _ in range(4)]
    alone, threads = [gradients(case.function, *call) for call in calls], sk.get_num_threads()
    sk.set_num_threads(threads + 1)
    try:
        with ThreadPoolExecutor(8) as pool:
            together = list(pool.map(lambda call: gradients(case.function, *call), 4 * calls))
    finally:
        sk.set_num_threads(threads)
    for found, expected in zip(together, 4 * alone, strict=True):
        assert_same_bits(found, expected)


def large_calls(device):
    def values(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    offsets = torch.tensor([0, 1000, 1001, 2500, 4000], device=device)
    for name in ("rms_norm", "layer_norm"):
        yield name, (values(8192, 768), values(768), values(768)), {}
    for name in ("add_rms_norm", "add_layer_norm"):
        yield name, (values(600, 16384), values(600, 16384), values(16384), values(16384)), {}
    yield "gated_rms_norm", (values(3000, 4099), values(3000, 4099), values(4099)), {}
    for x in (values(4, 512, 2047), values(4, 2047, 512).mT):
        yield "causal_conv1d", (x, values(512, 4), values(512)), {"activation": "silu"}
    for size in (64, 128):
        heads = [values(4, 1000, count, size) for count in (16, 4, 4)]
        yield "attention", heads, {"causal": True, "sinks": values(16), "return_lse": True}
        yield "varlen_attention", [*(x.flatten(0, 1) for x in heads), offsets], {"softcap": 20.0}
    yield (
        "merge_attention",
        (values(9000, 128), values(9000).float(), values(9000, 128), values(9000).float()),
        {},
    )


def test_the_same_bits_in_100_runs_on_a_busy_gpu(cuda):
    rival, matrix, tried = torch.cuda.Stream(), randn(2048, 2048, device=cuda, dtype=torch.bfloat16), set()
    for name, args, kwargs in large_calls(cuda):
        function = getattr(sk, name)
        changes = random_like(function(*args, **kwargs))
        first, differences = gradients(function, args, kwargs, changes), 0
        for number in range(100):
            with torch.cuda.stream(rival):
                for _ in range(number % 8):
                    matrix @ matrix
            pairs = zip(gradients(function, args, kwargs, changes), first, strict=True)
            differences += sum((now != then).sum() for now, then in pairs)
        assert differences == 0, name
        tried.add(name)
    assert tried == {case.name for case in WITH_GRADIENTS}


@every_case_with_gradients
def test_a_graph_replays_both_passes_with_new_contents(case, cuda):
    args, kwargs, changes = call_and_changes(case, cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gradients(case.function, args, kwargs, changes)
    for tensor in (*leaves_of(args, kwargs).values(), *changes):
        tensor.copy_(tensor.flip(0))
    graph.replay()
    assert_same_bits(found, gradients(case.function, args, kwargs, changes))


@every_case_with_gradients
def test_a_second_derivative_raises(case, device):
    args, kwargs = requiring_gradients(*case.arguments(device, torch.float32))
    (gradient,) = torch.autograd.grad(
        as_tuple(case.function(*args, **kwargs))[0].sum(), args[0], create_graph=True
    )
    with pytest.raises(
        NotImplementedError, match=f"^{case.name}: a gradient is needed, but .* no second derivative"
    ):
        gradient.sum().backward()


def test_attention_keeps_memory_linear_in_length(cuda):
    def extra_bytes(length):
        args = [randn(1, length, 2, 64, device=cuda, dtype=torch.bfloat16) for _ in range(3)]
        changes, before = random_like(args[0]), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        gradients(sk.attention, args, {"causal": True}, changes)
        return torch.cuda.max_memory_allocated() - before

    assert extra_bytes(40960) <= 11 * extra_bytes(4096)
