"""The axes along which each function mixes nothing, so that every rank can compute its own shard.

A rule gives each array a pattern with a letter for each axis. Axes with the same letter are split together,
and "." is never split. A pattern is aligned with the last axes, as in broadcasting, or with the first if it
ends in "*". The earlier an array stands in a rule, the more say it has in how a call is split.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

from surekern._operation import Arguments, Placeholder, Shape

HEADS = "h"
"""The one letter whose axes may differ in size, because each entry of one serves a run of the other's."""
_ROWS = "01234567"


class Rule(NamedTuple):
    patterns: dict[str, str]
    """Each key has the names of some arguments."""
    whole: str = ""
    """Letters that this call cannot split after all."""
    groups: Any = None
    """A number of runs of heads, none of which may be cut."""
    apart: tuple[str, ...] = ()
    """The arrays of a part of the work that has no heads to split, and that every rank then does whole."""


def _shape(value: Any) -> Shape:
    # Dynamo in PyTorch 2.11 cannot ask an enum for an attribute.
    return tuple(value.shape) if value is not Placeholder.FRESH_SEED and hasattr(value, "shape") else ()


def _norm(call: Arguments) -> Rule:
    return Rule(
        {"x residual out residual_out": _ROWS[: call["x"].ndim - 1] + ".", "weight bias out_scale": ""}
    )


def _gated_norm(call: Arguments) -> Rule:
    x, size = call["x"], call["group_size"]
    patterns = {"x gate out": _ROWS[: x.ndim - 1] + HEADS, "weight": HEADS}
    return Rule(patterns, groups=x.shape[-1] // size if size else 1)


def _gated_activation(call: Arguments) -> Rule:
    return Rule({"gate up out": _ROWS[: call["gate"].ndim], "out_scale": ""})


def _rope(call: Arguments) -> Rule:
    tables = "bl." if call["positions"] is None else ""
    patterns = {"q k q_out k_out": "blh.", "positions": "bl", "cos sin": tables, "q_weight k_weight": ""}
    return Rule(patterns, apart=("k", "k_out", "k_weight") if _shape(call["k"])[-2:-1] == (1,) else ())


def _merge(call: Arguments) -> Rule:
    rows = _ROWS[: call["out_a"].ndim - 1]
    return Rule({"out_a out_b out": rows + ".", "lse_a lse_b lse": rows})


def _numbers_rows(seed: Any) -> bool:
    """Whether the draws depend on a row's number, which a shard would count from 0 again."""
    return seed is not Placeholder.FRESH_SEED and prod(_shape(seed)) == 1


def _whole_for_dropout(call: Arguments) -> str:
    """A given seed fixes the pattern, in which the head's number always takes part."""
    if not call["dropout"] or call["seed"] is Placeholder.FRESH_SEED:
        return ""
    return "bh" if _numbers_rows(call["seed"]) else "h"


def _attention(call: Arguments) -> Rule:
    patterns = {"q k v out": "b.h.", "lse": "b.h", "mask": "bh..", "alibi_slopes sinks": "bh"}
    return Rule(patterns | {"q_lens kv_lens kv_starts q_offset seed step": "b"}, _whole_for_dropout(call))


def _varlen_attention(call: Arguments) -> Rule:
    patterns = {"q k v out": "h.", "lse alibi_slopes sinks": "h", "cu_seqlens_q cu_seqlens_k seed step": ""}
    return Rule(patterns, _whole_for_dropout(call))


def _paged_attention(call: Arguments) -> Rule:
    patterns = {"k_cache v_cache": "h.", "q out": "b.h.", "lse": "b.h", "page_table": "b.", "kv_lens": "b"}
    patterns |= {"mask": "b..", "k_scale v_scale": "h", "alibi_slopes sinks": "bh", "cu_seqlens_q": ""}
    return Rule(patterns, "" if call["cu_seqlens_q"] is None else "b")


def _append_kv(call: Arguments) -> Rule:
    return Rule({"k_cache v_cache k v": "h.", "k_scale v_scale": "h", "page_table kv_lens cu_seqlens": ""})


def _with_states(call: Arguments, patterns: dict[str, str]) -> Rule:
    """Offsets and slots are numbers of tokens and rows in the whole, so only the heads can then be split."""
    numbers = [call.get(name) for name in ("cu_seqlens", "slots", "slots_out")]
    shared = {"state state_out": "bh*", "has_state rewind": "b", "cu_seqlens slots slots_out": ""}
    return Rule(patterns | shared, "b" if any(each is not None for each in numbers) else "")


def _convolution(call: Arguments) -> Rule:
    return _with_states(call, {"x out": "bh*", "weight bias": "h*"})


def _tokens(heads: Any) -> str:
    """The axes before the heads: an update may have no steps, and packed sequences have no batch."""
    return "b" + "." * (len(heads.shape) - 3)


def _selective(call: Arguments) -> Rule:
    tokens = _tokens(call["x"])
    return _with_states(call, {"x dt B C gate out": tokens + "h*", "A D dt_bias": "h*", "resets": tokens})


def _delta(call: Arguments) -> Rule:
    return _with_states(call, {"q k v g beta out": _tokens(call["q"]) + "h*"})


def _is_greedy(call: Arguments) -> bool:
    settings = (call["temperature"], 0), (call["top_p"], 0), (call["top_k"], 1)
    return any(isinstance(setting, (int, float)) and setting == value for setting, value in settings)


def _whole_for_draws(call: Arguments) -> str:
    return (
        "b" + HEADS + _ROWS if "seed" in call and _numbers_rows(call["seed"]) and not _is_greedy(call) else ""
    )


def _logits(lines: str, numbers: str, call: Arguments) -> Rule:
    """`lines` have a last axis for each row, and `numbers` one value. Either may be one for all rows."""
    rows = {name: _shape(call[name])[:-1] for name in lines.split()}
    rows |= {name: _shape(call[name]) for name in numbers.split()}
    # Rows of several axes may also be counted on one, which then holds a run for each entry of the first.
    is_flat = len(rows["logits"]) > 1 and any(len(each) == 1 and each[0] != 1 for each in rows.values())
    letters = HEADS + "." * len(_ROWS) if is_flat else _ROWS
    counts = {name: len(rows["logits" if call[name] is None else name]) for name in rows}
    return Rule({name: letters[:count] + "*" for name, count in counts.items()}, _whole_for_draws(call))


def _verify_draft(call: Arguments) -> Rule:
    arrays = f"logits draft draft_probs draft_lens {_FILTERS} seed step tokens counts"
    return Rule({arrays: "b*"}, _whole_for_draws(call))


_FILTERS = "temperature top_k top_p min_p"
_PENALTIES = "token_lens prompt_lens repetition_penalty presence_penalty frequency_penalty"
RULES: dict[str, Callable[[Arguments], Rule]] = {
    **dict.fromkeys(["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"], _norm),
    "gated_rms_norm": _gated_norm,
    "gated_activation": _gated_activation,
    "rope": _rope,
    "attention": _attention,
    "varlen_attention": _varlen_attention,
    "paged_attention": _paged_attention,
    "append_kv": _append_kv,
    "merge_attention": _merge,
    **dict.fromkeys(["causal_conv1d", "causal_conv1d_update"], _convolution),
    **dict.fromkeys(["selective_scan", "selective_state_update"], _selective),
    **dict.fromkeys(["gated_delta_rule", "gated_delta_update"], _delta),
    "sample": partial(_logits, "logits", f"{_FILTERS} seed step out logprobs"),
    "filtered_probs": partial(_logits, "logits out", _FILTERS),
    "process_logits": partial(_logits, "logits tokens bias_ids bias_values allowed out", _PENALTIES),
    "top_logprobs": partial(_logits, "logits ids logprobs", ""),
    "token_logprobs": partial(_logits, "logits", "tokens logprobs ranks"),
    "verify_draft": _verify_draft,
}


def letters_of(pattern: str, rank: int) -> str:
    """One for each axis of an array."""
    if pattern.endswith("*"):
        return (pattern[:-1] + "." * rank)[:rank]
    return ("." * rank + pattern)[len(pattern) :]
