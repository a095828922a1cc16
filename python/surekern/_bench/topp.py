"""Workloads for sampling."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

import surekern
from surekern._bench.workload import Contender, Workload, doubles, installed, label, relative_error

TOP_P = 0.9
SHAPES = {
    "cuda": [(1, 128256), (16, 128256), (64, 151936), (256, 151936), (1024, 151936), (64, 262144)],
    "cpu": [(1, 128256), (32, 128256)],
}


def zipf(noise: torch.Tensor) -> torch.Tensor:
    return -1.5 * (noise.argsort() + 1).log()


def _mostly_masked(noise: torch.Tensor) -> torch.Tensor:
    return noise.masked_fill(torch.rand_like(noise) >= 0.01, -torch.inf)


def _by_sorting(logits: torch.Tensor, top_k: int = 0) -> torch.Tensor:
    ordered, ids = logits.topk(top_k) if top_k else logits.sort(descending=True)
    probs = ordered.softmax(-1)
    probs = probs.masked_fill(probs.cumsum(-1) - probs >= TOP_P, 0)
    # The exponential race, as servers draw: torch.multinomial would wait for the device.
    return ids.gather(-1, (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True))


class Case(NamedTuple):
    name: str
    # A tuple is repeated down the rows.
    settings: dict[str, Any]
    # From unit normal noise.
    logits: Callable[[torch.Tensor], torch.Tensor] = zipf
    peer: Contender | None = None
    draws: bool = True


NUCLEUS = {"top_p": TOP_P}
EACH_ROW_ITS_OWN = {
    "temperature": (1.0, 0.7, 0.0, 1.0, 0.8),
    "top_k": (0, 40, 0, 20, 0),
    "top_p": (0.9, 0.95, 1.0, 0.8, 1.0),
    "min_p": (0.0, 0.0, 0.0, 0.0, 0.05),
}
CASES = [
    Case("top-p", NUCLEUS, peer=_by_sorting),
    Case("top-p, bfloat16", NUCLEUS, lambda noise: zipf(noise).bfloat16()),
    Case("top-p, top-k 50", {**NUCLEUS, "top_k": 50}, peer=partial(_by_sorting, top_k=50)),
    Case("greedy", {"temperature": 0.0}, peer=partial(torch.argmax, dim=-1)),
    Case("settings by row", EACH_ROW_ITS_OWN),
    Case("flat", NUCLEUS, torch.clone),
    Case("all equal", NUCLEUS, torch.zeros_like),
    Case("99% -inf", NUCLEUS, _mostly_masked),
    Case("top-p, top-k 5000", {**NUCLEUS, "top_k": 5000}),
    Case("filtered_probs", NUCLEUS, draws=False),
]


def workloads(device: torch.device) -> list[Workload]:
    return [workload(case, *shape, device) for case in CASES for shape in SHAPES[device.type]]


def sweep(device: torch.device) -> list[Workload]:
    """Also just past each whole number of waves of an H100."""
    counts = (
        sorted({*range(128, 1025, 64), 133, 140, 150, 160, 175, 200, 224, 265, 290, 400})
        if device.type == "cuda"
        else [1, 2, 8, 32]
    )
    case = CASES[0]._replace(peer=None)
    return [replace(workload(case, rows, 151936, device), swept=("rows", rows)) for rows in counts]


def demo(device: torch.device) -> list[Workload]:
    return [workload(CASES[0], 64 if device.type == "cuda" else 4, 128256, device)]


def workload(case: Case, rows: int, vocabulary: int, device: torch.device) -> Workload:
    settings: dict[str, Any] = {
        name: torch.tensor(value * rows, device=device)[:rows] if isinstance(value, tuple) else value
        for name, value in case.settings.items()
    }
    draw: Contender = partial(surekern.sample, **settings, seed=1)
    filtered_probs: Contender = partial(surekern.filtered_probs, **settings)

    def error(logits: torch.Tensor) -> float:
        probs = filtered_probs(logits)
        if not (probs.gather(-1, draw(logits)[:, None]) > 0).all():
            return math.inf
        last = {name: v[-1].item() if isinstance(v, torch.Tensor) else v for name, v in settings.items()}
        top_p = last.pop("top_p", 1)
        # A token at the very edge of a flat nucleus may fall on either side.
        kept = surekern.reference.filtered_probs(
            doubles(logits[-1]), **last, top_p=min(top_p * (1 + 1e-5), 1)
        )
        certain = surekern.reference.filtered_probs(doubles(logits[-1]), **last, top_p=top_p * (1 - 1e-5)) > 0
        kept *= certain | (doubles(probs[-1]) > 0)
        return relative_error(probs[-1], kept / kept.sum())

    peers: dict[str, Contender] = {"PyTorch": case.peer} if case.peer else {}
    if case.peer is _by_sorting:
        peers |= installed(
            "flashinfer",
            device,
            lambda peer, logits: peer.top_p_sampling_from_probs(peer.softmax(logits), TOP_P),
        )
    return Workload(
        case.name,
        label(rows, vocabulary),
        lambda: (case.logits(torch.randn(rows, vocabulary, device=device)),),
        draw if case.draws else filtered_probs,
        peers,
        error,
        # Of float32 logits whatever their type, so that the types compare by one yardstick.
        moved_bytes=rows * (4 * vocabulary + 8 if case.draws else 8 * vocabulary),
    )
