"""Pickles in the first stored format hold this name and its argument. See `migration`."""

from types import SimpleNamespace
from typing import Any

import torch

from surekern._transformers.families import convolution
from surekern._transformers.migration import migrate
from surekern._transformers.patching import patched_class

_forwards = SimpleNamespace()


def mix(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    migrate(module)
    return getattr(_forwards, _prepare(type(module)))(module, *args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare(kind: type) -> str:
    """The name of its patched `forward`. torch.compile can take a name as a constant, but not a function."""
    name = f"of_{id(kind)}"
    setattr(_forwards, name, patched_class(kind, ((convolution.FAMILY, convolution.SERVED),)).forward)
    return name
