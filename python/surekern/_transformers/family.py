"""What a family of kernels tells the patching mechanism."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from surekern._transformers.rebinding import StandIns, plain_function

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Served:
    """Modules of one class that are served equally share their patched class."""

    function: str | None
    """The name that `patch` reports. None is for a module that only helps others."""

    def forward(self, rebound: Forward, own: Forward) -> Forward:
        """The patched class's `forward`, from the one that calls the stand-ins and the class's own."""
        return rebound

    def attributes(self) -> dict[str, Any]:
        """What else the patched class has."""
        return {}


@dataclass(frozen=True)
class Left:
    reason: str


@dataclass(frozen=True, eq=False)
class Family:
    examine: Callable[[torch.nn.Module, frozenset[str]], Served | Left | None]
    """Of an unpatched module, and the global names that its methods reach. None means not of this family."""

    stand_ins: StandIns = field(default_factory=dict)


def defined_beside(module: torch.nn.Module, name: str) -> list[Any]:
    """What has that name in the files of the module's classes."""
    files = [sys.modules.get(kind.__module__) for kind in type(module).__mro__]
    return [plain_function(vars(file)[name]) for file in files if file and name in vars(file)]


def has_parameters(module: torch.nn.Module, name: str, parameters: list[str]) -> bool:
    """Whether each such function begins with these."""
    return all(
        callable(function) and list(inspect.signature(function).parameters)[: len(parameters)] == parameters
        for function in defined_beside(module, name)
    )
