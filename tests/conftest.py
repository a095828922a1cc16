import fcntl
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

import surekern as sk
from surekern import _core
from surekern._cli.devices import why_not_gpu

# JAX would otherwise take most of the GPU's memory from the other frameworks.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytest.register_assert_rewrite("helpers")

# Hypothesis mixes the constants of the modules imported so far into its draws, so a test's examples would
# depend on the tests before it. It has no setting for this.
providers._get_local_constants = lambda: providers._local_constants
settings.register_profile(
    "surekern",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=HealthCheck,
)
settings.register_profile(
    "few", settings.get_profile("surekern"), max_examples=6, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("surekern")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if the GPU tests would be skipped")
    parser.addoption(
        "--call-once", action="store_true", help="for racecheck: do not repeat calls into poisoned outputs"
    )


def pytest_sessionstart(session):
    from helpers import checks  # only now, so that its asserts are rewritten

    checks.repeats_calls = not session.config.getoption("--call-once")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if session.config.getoption("--require-gpu") and not is_hidden and (reason := why_not_gpu(0)):
        raise pytest.UsageError(
            f"This machine has a GPU, but its tests cannot run: {reason}. "
            "To test the CPU alone, set CUDA_VISIBLE_DEVICES to nothing."
        )


def pytest_configure(config):
    """Parallel workers share the cores. Each keeps two threads, so that the CPU kernels still divide work."""
    if workers := getattr(config.option, "numprocesses", None):
        share = max(len(os.sched_getaffinity(0)) // workers, 1)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(share, 2)))
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", str(share))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if "cuda" in item.fixturenames or any(
            isinstance(p, str) and p.startswith("cuda") for p in parameters
        ):
            item.add_marker(pytest.mark.needs_gpu)


def require_cuda():
    if not sk.info()["cuda_architectures"]:
        pytest.skip("this build of surekern is CPU only")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        require_cuda()
    return request.param


@pytest.fixture
def cuda():
    require_cuda()
    return "cuda"


@pytest.fixture
def smallest_gpu(cuda):
    """The GPU has the limits of the smallest. `_SUREKERN_SMALLEST_GPU=1` gives it them in every test."""
    _core.act_as_smallest_gpu(True)
    yield
    _core.act_as_smallest_gpu(os.environ.get("_SUREKERN_SMALLEST_GPU") == "1")


@pytest.fixture(scope="session", params=["float16", "bfloat16", "float32"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def restore_threads():
    before = sk.get_num_threads()
    yield
    sk.set_num_threads(before)


@pytest.fixture
def large_gpu(cuda, tmp_path_factory):
    """For arrays past 2^32 elements. Parallel workers take turns."""
    with open(tmp_path_factory.getbasetemp().parent / "large_gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 28 * 2**30:
            pytest.skip("needs 28 GiB of free GPU memory")
        yield cuda
        gc.collect()
        torch.cuda.empty_cache()
