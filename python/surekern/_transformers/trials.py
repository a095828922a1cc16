"""Trying a model's own code on a few numbers, to learn what it computes."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def apart(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls it outside the caller's autocast, default device and tracing, which all belong to a thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def random_numbers() -> Callable[..., torch.Tensor]:
    """From sizes to float32 numbers. They are the same each time, and leave PyTorch's generator alone."""
    generator = torch.Generator().manual_seed(0)
    return lambda *sizes: torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")
