from collections.abc import Iterator
from typing import Any

import numpy as np

from surekern.reference._numbers import Doubles, doubles, or_default, per_row


def filtered_probs(
    logits: Any, *, temperature: Any = 1.0, top_k: Any = 0, top_p: Any = 1.0, min_p: Any = 0.0
) -> Doubles:
    logits = doubles(logits)
    rows = logits.shape[:-1]
    settings = or_default(temperature, 1), or_default(top_p, 1), or_default(min_p, 0)
    reals = [per_row(doubles(np.float32(setting)), rows) for setting in settings]
    top_k = per_row(or_default(top_k, 0), rows)
    probs = np.empty(logits.shape)
    for row in np.ndindex(rows):
        probs[row] = _filter_row(logits[row], top_k[row], *(values[row] for values in reals))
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
    tokens = np.full(rows, -1)
    for row, random in zip(np.ndindex(rows), _generators(seed, or_default(step, 0), rows), strict=True):
        if probs[row].sum() > 0:
            tokens[row] = random.choice(probs.shape[-1], p=probs[row])
    if logprobs is None:
        return tokens
    if logprobs == "raw":
        probs = filtered_probs(logits)
    drawn = np.full(rows, np.nan)
    drawn[tokens >= 0] = probs[tokens >= 0, tokens[tokens >= 0]]
    return tokens, np.log(drawn)


def verify_draft(
    logits: Any,
    draft: Any,
    draft_probs: Any = None,
    *,
    draft_lens: Any = None,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    seed: Any = None,
    step: Any = 0,
) -> tuple[Any, Any]:
    """Defines the distribution. The kernels use other random bits."""
    logits, draft = doubles(logits), np.asarray(draft)
    batch, positions, vocabulary = logits.shape
    lens = per_row(positions - 1 if draft_lens is None else draft_lens, (batch,))
    steps = np.array(or_default(step, 0), dtype=object)
    tokens, goes_on = np.full((batch, positions), -1), np.ones(batch, bool)
    for position in range(positions):
        targets = filtered_probs(
            logits[:, position], temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p
        )
        for row, random in enumerate(_generators(seed, steps + position, (batch,))):
            p = targets[row]
            if not (goes_on[row] and p.sum() > 0):
                goes_on[row] = False
                continue
            drafted = draft[row, position] if position < lens[row] else -1
            if drafted >= 0:
                q = (
                    1.0 * (np.arange(vocabulary) == drafted)
                    if draft_probs is None
                    else doubles(draft_probs[row, position])
                )
                if random.random() * q[drafted] < p[drafted]:
                    tokens[row, position] = drafted
                    continue
                p = np.maximum(p - q, 0) if (p > q).any() else p
            tokens[row, position], goes_on[row] = random.choice(vocabulary, p=p / p.sum()), False
    return tokens, (tokens >= 0).sum(-1)


def _generators(seed: Any, step: Any, rows: tuple[int, ...]) -> Iterator[np.random.Generator]:
    seed = np.random.SeedSequence().entropy if seed is None else seed
    seeds, steps = (per_row(np.array(counter, dtype=object), rows) for counter in (seed, step))
    for flat, row in enumerate(np.ndindex(rows)):
        stream = flat if np.size(seed) == 1 else 0
        yield np.random.default_rng([int(seeds[row]) % 2**64, int(steps[row]) % 2**64, stream])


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
