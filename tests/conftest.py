import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import surekern as sk

# JAX would otherwise take most of the GPU's memory from the other frameworks.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytest.register_assert_rewrite("support")

settings.register_profile(
    "surekern",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=HealthCheck,
)
settings.load_profile("surekern")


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


@pytest.fixture(scope="session", params=["float16", "bfloat16", "float32"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def large_gpu(cuda):
    """For arrays past 2^32 elements."""
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    yield cuda
    torch.cuda.empty_cache()
