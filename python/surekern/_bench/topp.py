"""Workloads for sampling, from float32 logits."""

import math
from functools import partial

import torch

import surekern
from surekern._bench.workload import Contender, Inputs, Workload, doubles, installed, label, relative_error

TOP_P = 0.9
SHAPES = {
    "cuda": [(1, 128256), (16, 128256), (64, 151936), (256, 151936), (1024, 151936), (64, 262144)],
    "cpu": [(1, 128256), (32, 128256)],
}


def workloads(device: torch.device) -> list[Workload]:
    shapes = SHAPES[device.type]
    variants = [shapes[0], shapes[3]] if device.type == "cuda" else shapes[:1]
    return [
        *(_workload(*shape, device) for shape in shapes),
        *(_workload(*shape, device, top_k=50) for shape in variants),
        *(_workload(*shape, device, flat=True) for shape in variants),
    ]


def demo(device: torch.device) -> list[Workload]:
    return [_workload(64 if device.type == "cuda" else 4, 128256, device)]


def _by_sorting(logits: torch.Tensor, top_k: int) -> torch.Tensor:
    ordered, ids = logits.topk(top_k) if top_k else logits.sort(descending=True)
    probs = ordered.softmax(-1)
    probs = probs.masked_fill(probs.cumsum(-1) - probs >= TOP_P, 0)
    # The exponential race, as servers draw: torch.multinomial would wait for the device.
    return ids.gather(-1, (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True))


def _workload(
    rows: int, vocabulary: int, device: torch.device, top_k: int = 0, flat: bool = False
) -> Workload:
    ours = partial(surekern.sample, top_k=top_k, top_p=TOP_P, seed=1)

    def make_inputs() -> Inputs:
        if flat:
            return (torch.randn(rows, vocabulary, device=device),)
        ranks = torch.rand(rows, vocabulary, device=device).argsort() + 1
        return (-1.5 * ranks.log(),)  # Zipf's law, shuffled

    def error(logits: torch.Tensor) -> float:
        probs = surekern.filtered_probs(logits, top_k=top_k, top_p=TOP_P)
        if not (probs.gather(-1, ours(logits)[:, None]) > 0).all():
            return math.inf
        # A token at the very edge of a flat nucleus may fall on either side.
        return min(
            relative_error(
                probs[-1], surekern.reference.filtered_probs(doubles(logits[-1]), top_k=top_k, top_p=top_p)
            )
            for top_p in (TOP_P, TOP_P * (1 - 1e-5), TOP_P * (1 + 1e-5))
        )

    peers: dict[str, Contender] = {"topk" if top_k else "sorting": partial(_by_sorting, top_k=top_k)}
    if not top_k:
        peers |= installed(
            "flashinfer",
            device,
            lambda peer, logits: peer.top_p_sampling_from_probs(peer.softmax(logits), TOP_P),
        )
    name = "top-p" + ", top-k 50" * bool(top_k) + ", flat" * flat
    return Workload(
        name,
        label(rows, vocabulary),
        make_inputs,
        ours,
        peers,
        error,
        moved_bytes=rows * (4 * vocabulary + 8),
    )
