"""Overriding the stream that GPU work goes on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Override(threading.local):
    def __init__(self) -> None:
        self.handle: int | None = None  # Dynamo would take an attribute of the class for a constant


override = _Override()


@contextmanager
def stream(s: Any) -> Iterator[None]:
    """Put this thread's GPU calls on `s`, a stream object or a raw handle, instead of the current stream.

    As with a framework's own stream context, making `s` wait for the inputs is up to the caller. Results
    and scratch are allocated for `s`. Calls on JAX arrays always run on XLA's stream.

    Examples:
        >>> with sk.stream(side):
        ...     y = sk.rms_norm(x, weight)
    """
    previous, override.handle = override.handle, _handle_of(s)
    try:
        yield
    finally:
        override.handle = previous


def _handle_of(s: Any) -> int:
    if hasattr(s, "__cuda_stream__"):
        return int(s.__cuda_stream__()[1])
    handle = getattr(s, "cuda_stream", getattr(s, "ptr", s))
    if not isinstance(handle, int) or isinstance(handle, bool):
        raise TypeError(f"stream: s is of type {type(s).__name__}, but must be a CUDA stream or its handle")
    if not 0 <= handle < 2**64:
        raise ValueError(f"stream: s is {handle}, but a stream's handle is an address")
    return handle
