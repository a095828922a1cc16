import pytest

from surekern import _core


@pytest.fixture(params=["cpu", "cuda", "cuda-portable", "cuda-general", "cuda-smallest"])
def device(request):
    """Each device, and on a GPU each kernel. Unforced, a few queries take the decoding kernel, which
    has other variants on the smallest GPUs.
    """
    name, _, kernel = request.param.partition("-")
    if name == "cuda":
        request.getfixturevalue("smallest_gpu" if kernel == "smallest" else "cuda")
    _core.set_attention_kernel(kernel.removeprefix("smallest"))
    yield name
    _core.set_attention_kernel("")


def pytest_collection_modifyitems(items):
    """float32 takes the portable kernel unforced, and one 16-bit type shows that the general one converts."""
    repeats = {("cuda-portable", "float32"), ("cuda-general", "float16")}
    parameters = [item.callspec.params if hasattr(item, "callspec") else {} for item in items]
    items[:] = [
        item
        for item, values in zip(items, parameters, strict=True)
        if (values.get("device"), values.get("dtype")) not in repeats
    ]
