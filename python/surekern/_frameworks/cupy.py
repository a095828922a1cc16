"""CuPy arrays: NumPy's, with a device and a stream."""

from collections.abc import Iterator
from contextlib import contextmanager

import cupy

from surekern._frameworks.numpy import NumPyAdapter
from surekern._operation import Arguments, Array, Operation


class _RawStream:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _scratch(first: Array, size: int) -> Array:
    return cupy.empty(size, dtype=cupy.uint8)


class CuPyAdapter(NumPyAdapter):
    array_types = (cupy.ndarray,)
    library = cupy
    scratch = staticmethod(_scratch)

    def run(self, operation: Operation, arguments: Arguments) -> Arguments:
        with arguments[operation.first].device:
            return super().run(operation, arguments)

    def current_stream(self, first: Array) -> int:
        return int(cupy.cuda.get_current_stream().ptr)

    @contextmanager
    def using_stream(self, first: Array, handle: int) -> Iterator[None]:
        if hasattr(cupy.cuda.Stream, "from_external"):
            stream = cupy.cuda.Stream.from_external(_RawStream(handle))
        else:  # before CuPy 14
            stream = cupy.cuda.ExternalStream(handle)
        with stream:
            yield

    def fresh_seed(self, first: Array) -> int | Array:
        if cupy.cuda.get_current_stream().is_capturing():
            return 0  # the binding refuses the call; starting the generator here would break the capture
        # The generator is on the device. Its bits stay there, so nothing waits.
        return cupy.random.random_sample(1).view(cupy.int64)


ADAPTER = CuPyAdapter()
