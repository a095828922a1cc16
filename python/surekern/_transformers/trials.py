"""Trying a model's own code on a few numbers, to learn what it computes."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def apart(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls it outside the caller's autocast, default device and tracing, which all belong to a thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Its result, or None: whatever foreign code raises, it does not take such arguments."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about types or sizes that the model may never use
            return function(*args, **kwargs)
    except Exception:
        return None


def random_numbers() -> Callable[..., torch.Tensor]:
    """From sizes to float32 numbers. They are the same each time, and leave PyTorch's generator alone."""
    generator = torch.Generator().manual_seed(0)
    return lambda *sizes: torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")
