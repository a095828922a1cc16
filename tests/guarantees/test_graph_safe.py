"""Once its kernel is loaded, no GPU call waits. Each can be captured on its first use and replayed."""

import torch

from helpers.both_passes import Call
from helpers.cases import CASES, array_arguments, every_case
from helpers.checks import assert_same_bits
from helpers.programs import run_python

NO_LISTS = {"dt_bias", "q_weight", "k_weight", "resets"}


@every_case
def test_a_graph_replays_with_new_contents(case, cuda, dtype):
    call, graph = Call.of(case, cuda, dtype), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = call.run()
    for container, key in array_arguments(call.args, call.kwargs):
        backwards = container[key].flip(0)
        container[key].copy_(backwards[0] - backwards if str(key).startswith("cu_seqlens") else backwards)
    for change in call.changes:
        change.neg_()
    graph.replay()
    assert_same_bits(found, call.run())


def test_capture_works_on_first_use(cuda):
    code = """
        import torch
        from helpers.both_passes import Call
        from helpers.cases import CASES, convert_tensors
        calls = [Call.of(case, "cpu") for case in CASES]  # which uses each function, but not the GPU
        for call in calls:
            call.args, call.kwargs = convert_tensors(torch.Tensor.cuda, call.args, call.kwargs)
            call.changes = [change.cuda() for change in call.changes]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = [call.run() for call in calls]
        graph.replay()
        for call, results in zip(calls, found):
            call.assert_right(results)
        print(len(found))
    """
    assert run_python(code) == str(len(CASES))


@every_case
def test_no_call_waits_for_the_gpu(case, cuda):
    args, kwargs = case.arguments(cuda)
    rows = {name for name, v in kwargs.items() if isinstance(v, torch.Tensor) and v.ndim == 1} - NO_LISTS
    as_lists = kwargs | {name: kwargs[name].tolist() for name in rows}
    expected = case.call(args, as_lists)  # loads the kernel, which may wait
    torch.cuda._sleep(1_000_000_000)
    results = case.call(args, as_lists)
    assert not torch.cuda.current_stream().query()
    assert_same_bits(results, expected)
