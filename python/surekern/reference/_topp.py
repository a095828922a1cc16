from typing import Any

import numpy as np

from surekern.reference._numbers import Doubles, doubles


def filtered_probs(
    logits: Any, *, temperature: Any = 1.0, top_k: Any = 0, top_p: Any = 1.0, min_p: Any = 0.0
) -> Doubles:
    logits = doubles(logits)
    rows = logits.shape[:-1]
    reals = [_per_row(doubles(np.float32(setting)), rows) for setting in (temperature, top_p, min_p)]
    probs = np.empty(logits.shape)
    for row in np.ndindex(rows):
        probs[row] = _filter_row(logits[row], _per_row(top_k, rows)[row], *(values[row] for values in reals))
    return probs


def sample(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    seed: Any = None,
    step: Any = 0,
    logprobs: str | None = None,
) -> Any:
    """Defines the distribution and what a draw may depend on. The kernels use other random bits."""
    probs = filtered_probs(logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    rows = probs.shape[:-1]
    seed = np.random.SeedSequence().entropy if seed is None else seed
    seeds, steps = (_per_row(np.array(counter, dtype=object), rows) for counter in (seed, step))
    tokens = np.full(rows, -1)
    for flat, row in enumerate(np.ndindex(rows)):
        if probs[row].sum() > 0:
            stream = flat if np.size(seed) == 1 else 0
            random = np.random.default_rng([int(seeds[row]) % 2**64, int(steps[row]) % 2**64, stream])
            tokens[row] = random.choice(probs.shape[-1], p=probs[row])
    if logprobs is None:
        return tokens
    if logprobs == "raw":
        probs = filtered_probs(logits)
    drawn = np.full(rows, np.nan)
    drawn[tokens >= 0] = probs[tokens >= 0, tokens[tokens >= 0]]
    return tokens, np.log(drawn)


def _filter_row(logits: Doubles, top_k: int, temperature: float, top_p: float, min_p: float) -> Doubles:
    highest = logits.max(initial=-np.inf)
    if not highest > -np.inf:  # a NaN, or only -inf
        return np.full_like(logits, np.nan)
    if temperature == 0:
        temperature, top_k = 1.0, 1

    kept = np.argsort(-logits, kind="stable")[: top_k if top_k > 0 else None]
    weights = (
        1.0 * (logits[kept] == highest)
        if highest == np.inf
        else np.exp((logits[kept] - highest) / temperature)
    )
    mass_above = (np.cumsum(weights) - weights) / weights.sum()
    survives = ((mass_above < top_p) | (top_p == 1)) & (weights >= min_p)
    survives[0] = True

    probs = np.zeros_like(logits)
    probs[kept] = weights * survives / weights[survives].sum()
    return probs


def _per_row(setting: Any, rows: tuple[int, ...]) -> Any:
    values = np.asarray(setting)
    return np.broadcast_to(values.reshape(()), rows) if values.size == 1 else values.reshape(rows)
