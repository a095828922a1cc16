"""Leaving a call to the model's own code."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

_TYPES = (torch.float16, torch.bfloat16, torch.float32)

# Models hand their keywords down to every layer. These are about something else than any layer's result.
_BYSTANDERS = frozenset(
    [
        "cache_position",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_embeddings",
        "position_ids",
        "return_dict",
        "shift_labels",
        "use_cache",
    ]
)


def or_own(what: str, ours: Callable[..., Any], own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`ours` gives the result, or why there is none. Then `own` gets the same arguments."""
    result = ours(*args, **kwargs)
    if not isinstance(result, str):
        return result
    say_left(what, result)
    return own(*args, **kwargs)


def say_left(what: str, reason: str) -> None:
    if not torch.compiler.is_compiling():  # a warning would break the graph
        warnings.warn(f"surekern leaves {what} to the model's own code, because {reason}", stacklevel=2)


def why_unserved(*arrays: Any) -> str | None:
    for x in arrays:
        if x is None:
            continue
        if not isinstance(x, torch.Tensor):
            return f"it is given a {type(x).__name__}"
        if x.dtype not in _TYPES:
            return f"its input is {x.dtype}"
        if not (x.is_cuda or x.is_cpu):
            return f"its input is on {x.device.type}"
    return None


def why_unknown(extra: tuple[Any, ...], options: Mapping[str, Any], known: tuple[str, ...]) -> str | None:
    """For the positional arguments and the keywords that a stand-in has no parameter for."""
    if extra:
        return "it is given more arguments than surekern knows"
    for name, value in options.items():
        if value is not None and name not in known and name not in _BYSTANDERS:
            return f"it is given `{name}`, which surekern does not know"
    return None
