"""What a server does with logits besides drawing: penalties, biases, grammars and log-probabilities."""

from typing import Any

import numpy as np

from surekern._frameworks import run as _run
from surekern._operation import Array, Integers, Reals
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output
from surekern._operation import Shape as _Shape
from surekern._operation import option_pair as _option_pair

__all__ = ["process_logits", "token_logprobs", "top_logprobs"]


def _rows(logits: _Shape) -> _Shape:
    return logits[:-1]


def _n_a_row(logits: _Shape, n: Any) -> _Shape:
    """For an `n` that will be refused, nothing is allocated."""
    is_integer = isinstance(n, (int, np.integer)) or type(n).__name__ == "SymInt"
    return (*logits[:-1], n if is_integer and logits and 0 <= n <= logits[-1] else 0)


_PROCESS_LOGITS = _Operation("process_logits", [_Output("out", dtype="float32")])
_TOP_LOGPROBS = _Operation(
    "top_logprobs",
    [
        _Output("ids", _n_a_row, ("logits", "n"), dtype="int64"),
        _Output("logprobs", _n_a_row, ("logits", "n"), dtype="float32"),
    ],
    by_rows=("logits",),
)
_TOKEN_LOGPROBS = _Operation(
    "token_logprobs",
    [
        _Output("logprobs", _rows, ("logits",), dtype="float32"),
        _Output("ranks", _rows, ("logits",), dtype="int64"),
    ],
)


def process_logits(
    logits: Array,
    *,
    tokens: Integers | None = None,
    token_lens: Integers | None = None,
    prompt_lens: Integers | None = None,
    repetition_penalty: Reals | None = 1.0,
    presence_penalty: Reals | None = 0.0,
    frequency_penalty: Reals | None = 0.0,
    bias_ids: Integers | None = None,
    bias_values: Reals | None = None,
    allowed: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The float32 logits after, in this order: a bias, the three penalties, and a grammar's bitmask.

    `tokens`, (rows, T), holds each row's prompt and then what was generated. `token_lens` is by default T,
    and `prompt_lens` 0. For each token in it, a positive logit is divided by `repetition_penalty` and a
    negative one multiplied. For each token after the prompt, `presence_penalty` is subtracted once, and
    `frequency_penalty` for each occurrence. Each setting is one number, or one a row. None is its default.

    `bias_ids` and `bias_values` are (rows, n). A negative id, there or in `tokens`, is padding. `allowed` is
    int32, (rows, words): id j becomes -inf unless bit `j % 32` of word `j // 32` is set. `out` may be
    `logits`, of any float type.

    Examples:
        >>> sk.process_logits(logits, tokens=history, repetition_penalty=1.1, out=logits)
    """
    arguments = {
        "logits": logits,
        "tokens": tokens,
        "token_lens": token_lens,
        "prompt_lens": prompt_lens,
        "repetition_penalty": 1.0 if repetition_penalty is None else repetition_penalty,
        "presence_penalty": 0.0 if presence_penalty is None else presence_penalty,
        "frequency_penalty": 0.0 if frequency_penalty is None else frequency_penalty,
        "bias_ids": bias_ids,
        "bias_values": bias_values,
        "allowed": allowed,
        "out": out,
    }
    return _run(_PROCESS_LOGITS, arguments)["out"]


def top_logprobs(logits: Array, n: int, *, out: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
    """Return `(ids, logprobs)`, each (..., n): the `n` highest of each row's log-softmax, highest first.

    Equal logits rank by lower id, as in `sample`. `n` is at most 512. A row with a NaN, or with only -inf,
    gives -1 and NaN.

    Examples:
        >>> ids, logprobs = sk.top_logprobs(logits, 5)
    """
    ids, logprobs = _option_pair("top_logprobs", "out", out, "must be (ids, logprobs)")
    results = _run(_TOP_LOGPROBS, {"logits": logits, "n": n, "ids": ids, "logprobs": logprobs})
    return results["ids"], results["logprobs"]


def token_logprobs(
    logits: Array, tokens: Integers, *, out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Return `(logprobs, ranks)` of one given token a row. The highest token has rank 1.

    A negative id, or a row with a NaN or with only -inf, gives NaN and -1.

    Examples:
        >>> logprobs, ranks = sk.token_logprobs(logits[:, :-1], prompt[:, 1:])
    """
    logprobs, ranks = _option_pair("token_logprobs", "out", out, "must be (logprobs, ranks)")
    results = _run(
        _TOKEN_LOGPROBS, {"logits": logits, "tokens": tokens, "logprobs": logprobs, "ranks": ranks}
    )
    return results["logprobs"], results["ranks"]
