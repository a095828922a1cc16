"""Workloads for logit processing, log-probabilities and draft verification."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

import surekern
from surekern._bench.topp import NUCLEUS, zipf
from surekern._bench.workload import (
    Contender,
    Inputs,
    Variant,
    Workload,
    doubles,
    label,
    relative_error,
    value_type,
)

VOCABULARY, HISTORY, DRAFTS, TOP = 151936, 4096, 4, 20
ROWS = {"cuda": [1, 64, 256], "cpu": [32]}
SEQUENCES = {"cuda": 64, "cpu": 8}
PENALTIES: dict[str, Any] = {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.01}
TOP_K_50 = Variant(lambda logits, *_: surekern.sample(logits, top_k=50, seed=1))


def workloads(device: torch.device) -> list[Workload]:
    rows = ROWS[device.type]
    forms = [(False, "text"), (False, "uniform"), (True, "text"), (True, "uniform")]
    processing = [
        _processing(count, *form, device)
        for form in forms
        for count in rows
        if form[1] == "text" or count == rows[-1]
    ]
    ranking = [make(count, device) for make in (_top_logprobs, _token_logprobs) for count in rows]
    settings = [NUCLEUS, {}]
    drafts = [
        _verification(SEQUENCES[device.type], each, drawn, device)
        for drawn in (False, True)
        for each in settings
    ]
    return processing + ranking + drafts


def demo(device: torch.device) -> list[Workload]:
    return []


def _logits(*rows: int, device: torch.device) -> torch.Tensor:
    return zipf(torch.randn(*rows, VOCABULARY, device=device))


def _histories(kind: str, rows: int, device: torch.device) -> torch.Tensor:
    """In text, the share of the token with rank r goes as 1 / r. Each rank has a random id."""
    if kind == "uniform":
        return torch.randint(VOCABULARY, (rows, HISTORY), device=device, dtype=torch.int32)
    ranks = (VOCABULARY ** torch.rand(rows, HISTORY, device=device)).long() - 1
    return torch.randperm(VOCABULARY, device=device, dtype=torch.int32)[ranks]


def _processing(rows: int, in_place: bool, history: str, device: torch.device) -> Workload:
    """With a bitmask into float32, or without one in place."""
    options, dtype = PENALTIES | {"prompt_lens": HISTORY // 2}, value_type(device)

    def make_inputs() -> Inputs:
        words = torch.randint(-(2**31), 2**31, (rows, VOCABULARY // 32), device=device, dtype=torch.int32)
        return (
            _logits(rows, device=device).to(dtype),
            _histories(history, rows, device),
            *[words] * (not in_place),
        )

    def ours(logits: Any, tokens: Any, allowed: Any = None) -> Any:
        return surekern.process_logits(
            logits, tokens=tokens, allowed=allowed, **options, out=logits if in_place else None
        )

    def plain(logits: Any, tokens: Any, allowed: Any = None) -> Any:
        tokens, x = tokens.long(), logits.float()
        found, repetition = x.gather(-1, tokens), PENALTIES["repetition_penalty"]
        generated = tokens[:, HISTORY // 2 :]
        counts = torch.zeros_like(x).scatter_add_(-1, generated, x.new_ones(()).expand_as(generated))
        x = x.scatter(-1, tokens, torch.where(found > 0, found / repetition, found * repetition))
        x = x - PENALTIES["frequency_penalty"] * counts - PENALTIES["presence_penalty"] * (counts > 0)
        if allowed is None:
            return x
        bits = allowed[..., None] >> torch.arange(32, device=device, dtype=torch.int32) & 1
        return x.masked_fill(bits.flatten(1) == 0, -torch.inf)

    def error(logits: Any, tokens: Any, allowed: Any = None) -> float:
        last = {
            name: x[-1].cpu().numpy()
            for name, x in (("tokens", tokens), ("allowed", allowed))
            if x is not None
        }
        expected = surekern.reference.process_logits(doubles(logits[-1]), **last, **options)
        return relative_error(ours(logits, tokens, allowed)[-1].clamp(min=-40), np.maximum(expected, -40))

    moved = 0 if in_place else rows * (VOCABULARY * (dtype.itemsize + 4) + VOCABULARY // 8 + 4 * HISTORY)
    name = f"process_logits, {'in place' if in_place else 'bitmask'}, {history}"
    return Workload(name, label(rows, VOCABULARY), make_inputs, ours, {"PyTorch": plain}, error, moved)


def _top_logprobs(rows: int, device: torch.device) -> Workload:
    ours: Contender = partial(surekern.top_logprobs, n=TOP)
    return Workload(
        f"top_logprobs, {TOP}",
        label(rows, VOCABULARY),
        lambda: (_logits(rows, device=device),),
        ours,
        {"PyTorch": lambda logits: logits.log_softmax(-1).topk(TOP)},
        lambda logits: relative_error(
            ours(logits)[1][-1], surekern.reference.top_logprobs(doubles(logits[-1]), TOP)[1]
        ),
        4 * rows * VOCABULARY,
        variants={"sample": TOP_K_50},
    )


def _token_logprobs(rows: int, device: torch.device) -> Workload:
    def plain(logits: Any, tokens: Any) -> Any:
        logprobs = logits.log_softmax(-1)
        found = logprobs.gather(-1, tokens[:, None])
        return found, (logprobs >= found).sum(-1)

    def error(logits: Any, tokens: Any) -> float:
        expected = surekern.reference.token_logprobs(doubles(logits[-1:]), tokens[-1:].tolist())
        pairs = zip(surekern.token_logprobs(logits, tokens), expected, strict=True)
        return max(relative_error(found[-1:], wanted) for found, wanted in pairs)

    return Workload(
        "token_logprobs",
        label(rows, VOCABULARY),
        lambda: (_logits(rows, device=device), torch.randint(VOCABULARY, (rows,), device=device)),
        surekern.token_logprobs,
        {"PyTorch": plain},
        error,
        4 * rows * VOCABULARY,
        variants={"sample": TOP_K_50},
    )


def _verification(sequences: int, settings: dict[str, Any], is_drawn: bool, device: torch.device) -> Workload:
    """The draft's logits are the target's plus unit noise. The floor is that of its probabilities alone."""
    ours: Contender = partial(surekern.verify_draft, **settings, seed=1)

    def make_inputs() -> Inputs:
        logits = _logits(sequences, DRAFTS + 1, device=device)
        guesses = logits[:, :-1] + torch.randn_like(logits[:, :-1])
        if not is_drawn:
            return logits, guesses.argmax(-1)
        return (
            logits,
            surekern.sample(guesses, **settings, seed=2),
            surekern.filtered_probs(guesses, **settings),
        )

    def error(logits: Any, draft: Any, *draft_probs: Any) -> float:
        tokens, counts = ours(logits, draft, *draft_probs)
        probs = surekern.filtered_probs(logits, **settings).gather(-1, tokens.clamp(min=0)[..., None])[..., 0]
        accepted = (tokens[:, :-1] == draft).cumprod(-1).sum(-1)
        return 0 if (probs[tokens >= 0] > 0).all() and torch.equal(counts, accepted + 1) else math.inf

    return Workload(
        f"verify_draft, {'drawn' if is_drawn else 'certain'}, {'top-p' if settings else 'no filter'}",
        label(sequences, DRAFTS + 1, VOCABULARY),
        make_inputs,
        ours,
        {},
        error,
        4 * sequences * DRAFTS * VOCABULARY * is_drawn,
        variants={"sample": Variant(lambda logits, *_: surekern.sample(logits, **settings, seed=1))},
    )
