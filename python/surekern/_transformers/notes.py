"""What is known of a tensor, noted on it until it is edited."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Fact = TypeVar("Fact")

_NOTE = "_surekern_note"


def counting_edits(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it so that its results can take notes."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return function(*args, **kwargs)
    with torch.inference_mode(False), torch.no_grad():
        return function(*args, **kwargs)


def note(tensor: torch.Tensor, fact: object) -> None:
    if version := _version(tensor):
        setattr(tensor, _NOTE, (_graph(), version, fact))


def noted(tensor: torch.Tensor, kind: type[Fact]) -> Fact | None:
    """Whatever a model derives from a tensor is another tensor, without the note."""
    found = getattr(tensor, _NOTE, None)
    if found is None or found[0] != _graph() or found[1] != _version(tensor):
        return None
    return found[2] if isinstance(found[2], kind) else None


def _version(tensor: torch.Tensor) -> int:
    """It rises with each edit in place. 0 is for a tensor whose edits are not counted."""
    if torch.compiler.is_compiling():
        size: int = _version_as_a_size(tensor).shape[0]
        return size
    return 0 if tensor.is_inference() else tensor._version + 1


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _version_as_a_size(tensor: torch.Tensor) -> torch.Tensor:
    """To torch.compile a version is unknown data, but a size is a constant."""
    return torch.empty(0 if tensor.is_inference() else tensor._version + 1, 0, device="cpu")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _graph() -> str:
    """Versions can be compared only within one compiled graph, or outside all."""
    return str(torch._guards.CompileContext.current_compile_id())
