"""Pickles in the first stored format hold these names and arguments. See `migration`."""

from typing import Any

from surekern._transformers.classes import original_of
from surekern._transformers.families.norms import Norm, TypePairs
from surekern._transformers.migration import migrate


def normalise(
    module: Any, function: str, eps: float, offset: float, /, *args: Any, casts: TypePairs = (), **kwargs: Any
) -> Any:
    return _call(Norm(function, casts, weight_offset=offset), module, args, kwargs)


def normalise_gated(
    module: Any, eps: float, first: bool, group: int, /, *args: Any, casts: TypePairs = (), **kwargs: Any
) -> Any:
    return _call(Norm("gated_rms_norm", casts, norm_first=first, group_size=group), module, args, kwargs)


def _call(norm: Norm, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    migrate(module)
    return norm.call(original_of(type(module)).forward, module, args, kwargs)
