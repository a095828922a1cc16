"""What a mask says, in the terms of `surekern.attention`. It is noted on the mask until that is edited."""

from typing import Any, NamedTuple

import torch

_NOTE = "_surekern_layout"


class Layout(NamedTuple):
    causal: bool
    window: tuple[int, int] | None = None
    q_offset: Any = 0
    kv_starts: torch.Tensor | None = None
    kv_lens: torch.Tensor | None = None
    keys: torch.Tensor | None = None
    """(batch, 1, 1, keys), for padding that has holes, or that cannot be checked for them."""
    is_packed: bool = False
    offsets: torch.Tensor | None = None
    """Those of the packed documents, if they could be read."""

    def is_padded(self) -> bool:
        return not (self.kv_starts is None and self.kv_lens is None and self.keys is None)


def note(mask: torch.Tensor, layout: Layout) -> None:
    if version := _version(mask):
        setattr(mask, _NOTE, (_graph(), version, layout))


def layout_of(mask: torch.Tensor) -> Layout | None:
    """Whatever a model derives from a mask is another tensor, without the note."""
    noted = getattr(mask, _NOTE, None)
    if noted is None or noted[0] != _graph() or noted[1] != _version(mask):
        return None
    layout: Layout = noted[2]
    return layout


def _version(mask: torch.Tensor) -> int:
    """It rises with each edit in place. 0 is for a tensor whose edits are not counted."""
    if torch.compiler.is_compiling():
        size: int = _version_as_a_size(mask).shape[0]
        return size
    return 0 if mask.is_inference() else mask._version + 1


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _version_as_a_size(mask: torch.Tensor) -> torch.Tensor:
    """To torch.compile a version is unknown data, but a size is a constant."""
    return torch.empty(0 if mask.is_inference() else mask._version + 1, 0, device="cpu")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _graph() -> str:
    """Versions can be compared only within one compiled graph, or outside all."""
    return str(torch._guards.CompileContext.current_compile_id())
