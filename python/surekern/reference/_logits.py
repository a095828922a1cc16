import math
from typing import Any

import numpy as np

from surekern.reference._numbers import Doubles, doubles, or_default, per_row


def process_logits(
    logits: Any,
    *,
    tokens: Any = None,
    token_lens: Any = None,
    prompt_lens: Any = None,
    repetition_penalty: Any = 1.0,
    presence_penalty: Any = 0.0,
    frequency_penalty: Any = 0.0,
    bias_ids: Any = None,
    bias_values: Any = None,
    allowed: Any = None,
) -> Doubles:
    logits = doubles(logits)
    rows, vocabulary = logits.shape[:-1], logits.shape[-1]
    tokens, bias_ids, words = (_lines(given, rows).astype(np.int64) for given in (tokens, bias_ids, allowed))
    bias_values = doubles(_lines(bias_values, rows))
    lens = per_row(tokens.shape[-1] if token_lens is None else token_lens, rows)
    prompts = per_row(or_default(prompt_lens, 0), rows)
    repetition, presence, frequency = (
        per_row(doubles(np.float32(or_default(each, default))), rows)
        for each, default in ((repetition_penalty, 1), (presence_penalty, 0), (frequency_penalty, 0))
    )

    def totals(ids: Any, values: Any = None) -> Any:
        return np.bincount(ids[ids >= 0], None if values is None else values[ids >= 0], vocabulary)

    for row in np.ndindex(rows):
        x = logits[row] + totals(bias_ids[row], bias_values[row])
        history = tokens[row][: lens[row]]
        x = np.where(totals(history) > 0, np.where(x > 0, x / repetition[row], x * repetition[row]), x)
        generated = totals(history[prompts[row] :])
        logits[row] = x - presence[row] * (generated > 0) - frequency[row] * generated
        if allowed is not None:
            bits = (words[row][:, None] >> np.arange(32) & 1).ravel()
            logits[row][~np.isin(np.arange(vocabulary), np.flatnonzero(bits))] = -np.inf
    return doubles(logits)


def top_logprobs(logits: Any, n: int) -> tuple[Any, Doubles]:
    logprobs = _log_softmax(doubles(logits))
    ids = _ranking(logits)[..., :n]
    found = np.take_along_axis(logprobs, ids, -1)
    return np.where(np.isnan(found), -1, ids), found


def token_logprobs(logits: Any, tokens: Any) -> tuple[Doubles, Any]:
    is_token = np.arange(np.shape(logits)[-1]) == np.asarray(tokens)[..., None]
    found = np.where(is_token.any(-1), _log_softmax(doubles(logits)).sum(-1, where=is_token), np.nan)
    ranks = 1 + _ranking(logits).argsort(-1).sum(-1, where=is_token)
    return found, np.where(np.isnan(found), -1, ranks)


def _ranking(logits: Any) -> Any:
    return np.argsort(-doubles(logits), -1, kind="stable")


def _log_softmax(logits: Doubles) -> Doubles:
    """NaN for a row with a NaN, or with only -inf. Entries of +inf share all the mass."""
    highest = logits.max(-1, keepdims=True, initial=-np.inf)
    with np.errstate(invalid="ignore", divide="ignore"):
        below = np.where((logits == highest) & (highest > -np.inf), 0, logits - highest)
        return doubles(below - np.log(np.exp(below).sum(-1, keepdims=True)))


def _lines(given: Any, rows: tuple[int, ...]) -> Any:
    """One for each row, from one for all or one for each."""
    lines = np.asarray([] if given is None else given)
    shape = (*rows, lines.shape[-1])
    return np.broadcast_to(lines.ravel(), shape) if math.prod(lines.shape[:-1]) == 1 else lines.reshape(shape)
