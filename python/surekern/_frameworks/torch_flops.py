"""Formulas for `FlopCounterMode`. As in PyTorch's own, only products count, at two for a multiply-add."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from operator import mul
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from surekern._operation import Arguments, Operation


def _values(tensor: torch.Tensor) -> list[int] | None:
    return None if tensor.is_meta or is_fake(tensor) else tensor.reshape(-1).tolist()


def _lengths(offsets: torch.Tensor) -> list[int] | None:
    values = _values(offsets)
    return None if values is None else [end - start for start, end in pairwise(values)]


def _dense_pairs(call: Arguments) -> Any:
    """Of a query and a key. SDPA's formulas also count those that a mask or causality hides."""
    return prod(call["q"].shape[:2]) * call["k"].shape[1]


def _packed_pairs(call: Arguments) -> Any:
    """Where the offsets cannot be read, the sequences count as equally long."""
    offsets = call["cu_seqlens_q"]
    queries, keys = (
        _lengths(offsets),
        _lengths(offsets if call["cu_seqlens_k"] is None else call["cu_seqlens_k"]),
    )
    if queries is None or keys is None:
        return call["q"].shape[0] * call["k"].shape[0] // torch.sym_max(offsets.shape[0] - 1, 1)
    return sum(map(mul, queries, keys))


def _paged_pairs(call: Arguments) -> Any:
    """Where the lengths cannot be read, every page of the table counts as full."""
    q, table, offsets, lengths = call["q"], call["page_table"], call["cu_seqlens_q"], call["kv_lens"]
    keys = _values(lengths)
    if keys is None:
        return prod(q.shape[:-2]) * table.shape[1] * call["k_cache"].shape[1]
    return q.shape[1] * sum(keys) if offsets is None else sum(map(mul, _lengths(offsets) or (), keys))


def _attention(pairs: Callable[[Arguments], Any], values: str, call: Arguments, is_backward: bool) -> Any:
    """The backward pass finds the scores again, and then four gradients: two as wide as D, and two as Dv."""
    (heads, size), value_size = call["q"].shape[-2:], call[values].shape[-1]
    return 2 * pairs(call) * heads * (3 * size + 2 * value_size if is_backward else size + value_size)


def _products(each: int, wide: str, deep: str, call: Arguments, is_backward: bool) -> Any:
    """`each` for every element of `wide` and every column of `deep`. A product has two gradients."""
    return 2 * each * call[wide].numel() * call[deep].shape[-1] * (2 if is_backward else 1)


_CONVOLUTION = partial(_products, 1, "x", "weight")
# The scans count as their recurrences: writing the state and reading it, and the delta rule's correction.
_SELECTIVE, _DELTA = partial(_products, 2, "x", "B"), partial(_products, 3, "v", "k")
_FORMULAS: dict[str, Callable[[Arguments, bool], Any]] = {
    "attention": partial(_attention, _dense_pairs, "v"),
    "varlen_attention": partial(_attention, _packed_pairs, "v"),
    "paged_attention": partial(_attention, _paged_pairs, "v_cache"),
    "causal_conv1d": _CONVOLUTION,
    "causal_conv1d_update": _CONVOLUTION,
    "selective_scan": _SELECTIVE,
    "selective_state_update": _SELECTIVE,
    "gated_delta_rule": _DELTA,
    "gated_delta_update": _DELTA,
}
_REGISTERED: dict[Any, Callable[..., Any]] = {}


def count_flops(operation: Operation, operator: Any, read: Callable[[Sequence[Any]], Arguments]) -> None:
    """`read` names the operator's arguments."""
    function = operation.name.removesuffix("_backward")
    if function not in _FORMULAS:
        return

    def formula(*positional: Any, out_val: Any = None) -> Any:
        return _FORMULAS[function](read(positional), function != operation.name)

    flop_counter.register_flop_formula(operator.overloadpacket, get_raw=True)(formula)
    _REGISTERED[operator.overloadpacket] = formula


def tell_active_counters() -> None:
    """A counter copies the formulas when it is made, and ours may have been registered only since."""
    for mode in _get_current_dispatch_mode_stack():
        counter = getattr(mode, "counter", None)
        if isinstance(counter, flop_counter.FlopCounterMode):
            counter.flop_registry = _REGISTERED | counter.flop_registry
