"""Leaving a call to the model's own code."""

import warnings

import torch

_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def why_unserved(x: torch.Tensor) -> str | None:
    if x.dtype not in _TYPES:
        return f"its input is {x.dtype}"
    return None if x.is_cuda or x.is_cpu or x.is_meta else f"its input is on {x.device.type}"


def say_left(what: str, reason: str) -> None:
    if not torch.compiler.is_compiling():  # a warning would break the graph
        warnings.warn(f"surekern leaves {what} to the model's own code, because {reason}", stacklevel=2)
