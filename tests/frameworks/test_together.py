"""The same memory on a GPU, through PyTorch, CuPy and JAX."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from helpers.cases import CASES, has_float8, of_arrays
from helpers.checks import assert_same_bits

cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
jax = pytest.importorskip("jax", reason="the jax extra is not installed")
pytestmark = pytest.mark.usefixtures("cuda")

FROM_TORCH = {"torch": lambda tensor: tensor, "cupy": cupy.from_dlpack, "jax": jax.dlpack.from_dlpack}


def observe(work):
    """Its result, our kernels that it ran, and the copies and the host's waits in it."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        with record_function("work"):
            result = work()
        jax.block_until_ready(result)
        torch.cuda.synchronize()
    events = profiler.events()
    span = next(
        event.time_range for event in events if event.name == "work" and event.device_type.name == "CPU"
    )
    kernels = [
        event.name for event in events if "surekern::" in event.name and event.device_type.name == "CUDA"
    ]
    copies = [event.name for event in events if "memcpy" in event.name.lower()]
    waits = [
        e.name for e in events if "Synchronize" in e.name and span.start <= e.time_range.start <= span.end
    ]
    return result, kernels, copies + waits


def test_the_profile_shows_a_copy_and_a_wait():
    seen = " ".join(observe(torch.ones(4, device="cuda").tolist)[2])
    assert "Memcpy DtoH" in seen
    assert "Synchronize" in seen


def jitted(function, case):
    """Compiled, JAX has its numbers on the device, and may overwrite the states that it is given."""
    compiled = jax.jit(lambda *arrays: function(arrays), donate_argnums=case.updates)
    return lambda arrays: compiled(*arrays)


@pytest.mark.parametrize("framework", FROM_TORCH)
@pytest.mark.parametrize("on_side_stream", [False, True], ids=["default", "side"])
def test_the_same_kernels_give_the_same_bits_with_no_copy_or_wait(framework, on_side_stream):
    side = torch.cuda.Stream() if on_side_stream else torch.cuda.default_stream()
    cupy_side = cupy.cuda.Stream(non_blocking=True) if on_side_stream else cupy.cuda.Stream.null
    chosen = [case for case in CASES if not (framework == "cupy" and has_float8(case))]
    cases = [of_arrays(case, *case.arguments("cuda", torch.float16)) for case in chosen]
    functions = [function for function, _ in cases]
    if framework == "jax":
        functions = list(map(jitted, functions, chosen))

    def run(functions, convert):
        inputs = [[convert(tensor.clone()) for tensor in tensors] for _, tensors in cases]
        return lambda: [function(arrays) for function, arrays in zip(functions, inputs, strict=True)]

    expected, expected_kernels, _ = observe(run([function for function, _ in cases], FROM_TORCH["torch"]))
    convert = FROM_TORCH[framework]
    # An imported buffer cannot be donated.
    convert = (lambda tensor: FROM_TORCH["jax"](tensor).copy()) if framework == "jax" else convert
    with torch.cuda.stream(side), cupy_side:
        observe(run(functions, convert))  # compiles, and loads the kernels
        results, kernels, copies_and_waits = observe(run(functions, convert))
    assert copies_and_waits == []
    assert sorted(kernels) == sorted(expected_kernels)
    assert len(kernels) >= len(chosen)
    for found, wanted in zip(results, expected, strict=True):
        tensors = tuple(torch.from_dlpack(array) for array in found)
        assert_same_bits(tuple(x.long() if x.dtype == torch.int32 else x for x in tensors), wanted)
