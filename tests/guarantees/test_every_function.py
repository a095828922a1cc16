"""What holds for every function in the table of cases."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import surekern as sk
from cases import CASES, array_arguments, convert_tensors, every_case
from support import LAYOUTS, Poisoned, as_tuple, assert_same_bits, is_poison, run_python

NOT_KERNELS = {"get_cmake_dir", "get_include", "get_num_threads", "info", "set_num_threads", "stream"}


def test_every_public_function_has_a_case_and_a_reference():
    functions = {name for name in sk.__all__ if inspect.isfunction(getattr(sk, name))} - NOT_KERNELS
    assert {case.name for case in CASES} == functions == set(sk.reference.__all__)


@every_case
def test_the_reference_takes_the_same_arguments(case):
    def defaults(function):
        parameters = inspect.signature(function).parameters
        return [(name, parameter.default) for name, parameter in parameters.items() if name not in case.outs]

    assert defaults(getattr(sk.reference, case.name)) == defaults(case.function)


@pytest.mark.sanitize
@every_case
def test_is_right_and_leaves_its_inputs_alone(case, device, dtype):
    args, kwargs = case.arguments(device, dtype)
    before = convert_tensors(torch.clone, args, kwargs)
    results = case.call(args, kwargs)
    case.assert_right(results, *before)
    assert all(result.device.type == device for result in results)
    for (now, key), (then, _) in zip(array_arguments(args, kwargs), array_arguments(*before), strict=True):
        assert_same_bits(now[key], then[key])


@every_case
@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
def test_any_layout_of_inputs_and_outputs(case, layout, device):
    args, kwargs = case.arguments(device)
    outs = [LAYOUTS[layout](Poisoned(result).array) for result in case.call(args, kwargs)]
    moved_args, moved_kwargs = convert_tensors(LAYOUTS[layout], *convert_tensors(torch.clone, args, kwargs))
    results = case.function(*moved_args, **moved_kwargs, **case.out_keywords(outs))
    case.assert_right(as_tuple(results), args, kwargs)


@every_case
def test_eight_threads_get_the_bits_of_one(case, device):
    calls = [case.arguments(device) for _ in range(8)]
    alone = [case.call(*call) for call in calls]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda call: [case.call(*call) for _ in range(20)], calls))
    for expected, runs in zip(alone, together, strict=True):
        for results in runs:
            assert_same_bits(results, expected)


@every_case
def test_a_graph_replays_with_new_contents(case, cuda):
    args, kwargs = case.arguments(cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.call(args, kwargs)
    for container, key in array_arguments(args, kwargs):
        backwards = container[key].flip(0)
        container[key].copy_(backwards[0] - backwards if str(key).startswith("cu_seqlens") else backwards)
    graph.replay()
    assert_same_bits(results, case.call(args, kwargs))


def test_capture_works_on_first_use(cuda):
    code = """
        import torch
        from cases import CASES
        calls = [(case, *case.arguments("cuda")) for case in CASES]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [case.call(args, kwargs) for case, args, kwargs in calls]
        graph.replay()
        for result, (case, args, kwargs) in zip(results, calls):
            case.assert_right(result, args, kwargs)
        print(len(results))
    """
    assert run_python(code) == str(len(CASES))


@every_case
def test_no_call_waits_for_the_gpu(case, cuda):
    args, kwargs = case.arguments(cuda)
    as_lists = {
        name: v.tolist() if isinstance(v, torch.Tensor) and v.ndim == 1 else v for name, v in kwargs.items()
    }
    expected = case.call(args, as_lists)  # loads the kernel, which may wait
    torch.cuda._sleep(1_000_000_000)
    results = case.call(args, as_lists)
    assert not torch.cuda.current_stream().query()
    assert_same_bits(results, expected)


def spoil_type(tensor):
    return tensor.to(torch.int8)


def spoil_shape(tensor):
    return tensor.new_zeros((7,) * (tensor.ndim + 2))


def assert_each_array_is_refused(case, device, spoil, error, message, skip_first=False):
    names = list(inspect.signature(case.function).parameters)
    good = case.arguments(device)
    for place in range(skip_first, len(array_arguments(*good))):
        args, kwargs = convert_tensors(torch.clone, *good)
        container, key = array_arguments(args, kwargs)[place]
        container[key] = spoil(container[key])
        name = names[key] if container is args else key
        outs = [Poisoned(result).array for result in case.call(*good)]
        for out_keywords in ({}, case.out_keywords(outs)):
            with pytest.raises(error, match=f"^{case.name}: " + message.format(name=name)):
                case.function(*args, **kwargs, **out_keywords)
        assert all(is_poison(out) for out in outs)
        for position in set(case.updates) - {key}:
            assert_same_bits(args[position], good[0][position])


@every_case
def test_a_wrong_type_is_refused(case, device):
    assert_each_array_is_refused(case, device, spoil_type, TypeError, "{name} is int8, but ")


@every_case
def test_what_is_no_array_is_refused(case, device):
    assert_each_array_is_refused(
        case, device, lambda _: "text", TypeError, "{name} is of type str, but must be "
    )


@every_case
def test_a_wrong_shape_is_refused(case, device):
    assert_each_array_is_refused(case, device, spoil_shape, ValueError, r"\w+ has shape \(.*\), but ")


@every_case
def test_a_wrong_device_is_refused(case, cuda):
    message = r"{name} is on cpu, but \w+ is on cuda:0"
    assert_each_array_is_refused(case, cuda, torch.Tensor.cpu, ValueError, message, skip_first=True)


@every_case
def test_float64_is_refused_with_the_cast_to_write(case, device):
    args, kwargs = case.arguments(device, torch.float64)
    with pytest.raises(
        TypeError, match=r"is float64, .* cast it with \w+\.astype\(\"float32\"\), or \w+\.float\(\)"
    ):
        case.function(*args, **kwargs)


@every_case
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (spoil_type, TypeError, "is int8"),
        (spoil_shape, ValueError, "has shape"),
        (lambda out: out[:1].expand_as(out), ValueError, "overlaps itself"),
    ],
    ids=["type", "shape", "broadcast"],
)
def test_a_wrong_output_is_refused(case, spoil, error, message, device):
    args, kwargs = case.arguments(device)
    results = case.call(args, kwargs)
    for spoilt in range(len(results) - len(case.updates)):
        outs = [Poisoned(result).array for result in results]
        given = [spoil(out) if number == spoilt else out for number, out in enumerate(outs)]
        with pytest.raises(
            error, match=f"^{case.name}: (out|residual_out|state_out|lse|logprobs) .*{message}"
        ):
            case.function(*args, **kwargs, **case.out_keywords(given))
        assert all(is_poison(out) for out in outs)
