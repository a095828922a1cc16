"""Following how transformers composes a mask, to learn its layout. The model still gets its own mask."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import masking_utils

from surekern._transformers.families import documents
from surekern._transformers.families.attention import packing
from surekern._transformers.families.attention.layout import Layout
from surekern._transformers.family import Family, Served
from surekern._transformers.notes import counting_edits, note
from surekern._transformers.rebinding import ObjectStandIn

Function = Callable[..., Any]

_OPTIONS = frozenset(
    [
        *("batch_size", "q_length", "kv_length", "q_offset", "kv_offset", "dtype", "device", "config"),
        *("mask_function", "attention_mask", "local_size", "use_vmap"),
        *("allow_is_causal_skip", "allow_is_bidirectional_skip"),
    ]
)


class _Rule:
    """A mask function of transformers, and its meaning: the query at p sees keys p - left to p + right."""

    def __init__(
        self,
        function: Function,
        left: int | None = None,
        right: int | None = None,
        numbers: torch.Tensor | None = None,
        needs_documents: bool = False,
    ) -> None:
        self.function, self.left, self.right = function, left, right
        self.numbers, self.needs_documents = numbers, needs_documents

    def __call__(self, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return self.function(batch, head, query, key)


def _rule_of(function: Any) -> _Rule | None:
    if function is masking_utils.causal_mask_function:
        return _Rule(function, right=0)
    if function is masking_utils.bidirectional_mask_function:
        return _Rule(function)
    return function if isinstance(function, _Rule) else None


def _within(own: Function, *args: Any, **kwargs: Any) -> Function:
    function: Function = own(*args, **kwargs)
    size = _only(args, kwargs)
    if own is masking_utils.sliding_window_overlay and isinstance(size, int) and size > 0:
        return _Rule(function, left=size - 1)
    if own is masking_utils.sliding_window_bidirectional_overlay and isinstance(size, int) and size >= 0:
        return _Rule(function, left=size, right=size)
    return function


def _in_one_document(own: Function, *args: Any, **kwargs: Any) -> Function:
    function: Function = own(*args, **kwargs)
    is_known = own is masking_utils.packed_sequence_mask_function
    return _Rule(function, numbers=_only(args, kwargs)) if is_known else function


def _only(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = [*args, *kwargs.values()]
    return values[0] if len(values) == 1 else None


def _by_positions(own: Function, mask_function: Function, position_ids: torch.Tensor) -> Function:
    """Within a document positions rise by one, so there the rule stays as it was."""
    function: Function = own(mask_function, position_ids)
    rule = _rule_of(mask_function)
    if rule is None or rule.numbers is not None:
        return function
    return _Rule(function, rule.left, rule.right, needs_documents=True)


def _all_of(own: Function, *functions: Function) -> Function:
    function: Function = own(*functions)
    rules = [rule for rule in [_rule_of(each) for each in functions] if rule is not None]
    numbers = [rule.numbers for rule in rules if rule.numbers is not None]
    if own is not masking_utils.and_masks or len(rules) != len(functions) or len(numbers) > 1:
        return function
    lefts = [rule.left for rule in rules if rule.left is not None]
    rights = [rule.right for rule in rules if rule.right is not None]
    return _Rule(
        function,
        min(lefts) if lefts else None,
        min(rights) if rights else None,
        numbers[0] if numbers else None,
        any(rule.needs_documents for rule in rules),
    )


def make_mask(own: Function, *args: Any, **options: Any) -> Any:
    """What `own` makes, with a note of its layout if all of that is understood."""
    rule = _rule_of(options.get("mask_function"))
    if rule is None:
        return own(*args, **options)
    options["mask_function"] = rule.function
    is_known = own is masking_utils.sdpa_mask or own is masking_utils.eager_mask
    if args or not is_known or any(name not in _OPTIONS for name in options):
        return own(*args, **options)
    mask = counting_edits(own, **options)
    if mask is not None and (layout := _layout(rule, _has_waited(own, options), **options)) is not None:
        note(mask, layout)
    return mask


def _has_waited(own: Function, options: dict[str, Any]) -> bool:
    """Whether transformers has just read the padding, to see if it can do without a mask."""
    if options.get("allow_is_bidirectional_skip"):
        return True
    keys, offset, local_size = options["kv_length"], options.get("q_offset", 0), options.get("local_size")
    return bool(
        own is masking_utils.sdpa_mask
        and options.get("allow_is_causal_skip", True)
        and not torch.compiler.is_compiling()
        and (local_size is None or keys < local_size)
        and (options["q_length"] in (1, keys) or isinstance(offset, torch.Tensor) or offset == 0)
    )


def _layout(
    rule: _Rule,
    has_waited: bool,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    attention_mask: torch.Tensor | None = None,
    **_: Any,
) -> Layout | None:
    causal = rule.right == 0
    is_unbounded = rule.left is None and (causal or rule.right is None)
    window = None if is_unbounded else (_side(rule.left), _side(rule.right))
    if isinstance(kv_offset, torch.Tensor) or (attention_mask is not None and attention_mask.ndim != 2):
        return None
    if rule.numbers is not None:
        is_whole = attention_mask is None and rule.numbers.shape == (batch_size, q_length)
        if (
            not is_whole
            or isinstance(q_offset, torch.Tensor)
            or q_length != kv_length
            or q_offset != kv_offset
        ):
            return None
        # transformers has read the numbers, to see if there are several documents.
        is_read = documents.is_free_to_read(rule.numbers, after_a_wait=True)
        offsets = documents.offsets_of(rule.numbers, after_a_wait=True) if is_read else None
        return Layout(causal, window, is_packed=True, offsets=offsets)
    if rule.needs_documents:
        return None

    offset = q_offset - kv_offset  # of a tensor also a copy, as a static cache advances its own in place
    if isinstance(offset, torch.Tensor):
        offset = offset.expand(batch_size)
    if attention_mask is None:
        return Layout(causal, window, offset)
    if attention_mask.dtype != torch.bool or attention_mask.shape[0] != batch_size:
        return None
    keys: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    keys = keys[:, kv_offset : kv_offset + kv_length]
    return Layout(causal, window, offset, *_padding(keys, has_waited))


def _side(keys: int | None) -> int:
    return -1 if keys is None else keys


def _padding(keys: torch.Tensor, has_waited: bool) -> tuple[Any, Any, Any]:
    """A layout's `kv_starts`, `kv_lens` and `keys`."""
    if keys.numel() and documents.is_free_to_read(keys, has_waited):
        starts = keys.view(torch.uint8).argmax(1)
        ends = starts + keys.sum(1)
        places = torch.arange(keys.shape[1], device=keys.device)
        holes = keys & (places >= ends[:, None])
        facts = torch.stack([holes.any(), starts.any(), (ends < keys.shape[1]).any()])
        has_holes, has_left, has_right = facts.tolist()
        if not has_holes:
            return starts if has_left else None, ends if has_right else None, None
    return None, None, keys[:, None, None].clone()


class _Registry(ObjectStandIn):
    def __getitem__(self, implementation: str) -> Function:
        return partial(make_mask, self._own[implementation])


def _examine(module: torch.nn.Module, names: frozenset[str]) -> Served | None:
    return packing.MaskMaker(None) if "ALL_MASK_ATTENTION_FUNCTIONS" in names else None


_STAND_INS: dict[str, Any] = {
    "ALL_MASK_ATTENTION_FUNCTIONS": _Registry,
    "_preprocess_mask_arguments": packing.preprocess,
    "and_masks": _all_of,
    "packed_sequence_mask_function": _in_one_document,
    "remap_positions_for_packed_sequence": _by_positions,
    "sliding_window_bidirectional_overlay": _within,
    "sliding_window_overlay": _within,
}
FAMILY = Family(_examine, _STAND_INS)
