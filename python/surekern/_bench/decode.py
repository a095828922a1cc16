"""Workloads for a paged cache: 32 query heads, 8 KV heads of 128, and shuffled pages of 16."""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import SDPBackend

import surekern
from surekern import _core
from surekern._bench.fmha import sdpa
from surekern._bench.workload import (
    Contender,
    Inputs,
    Variant,
    Workload,
    doubles,
    in_16_bits,
    label,
    on_host,
    random,
    relative_error,
    value_type,
)

HEADS, KV_HEADS, SIZE, PAGE = 32, 8, 128, 16
# Batch and keys.
SHAPES = {
    "cuda": [(1, 1024), (1, 32768), (16, 4096), (64, 1024), (64, 8192), (256, 2048)],
    "cpu": [(4, 4096)],
}
SERVED = 64, 2048
UNEVEN = [65536] + [512] * 63
PROMPTS = [(4, 4096), (16, 1024)]
CHECKED_QUERIES = 64
# Decoding keeps most of the cache out of L2, so in the usual rotation the rest would stay there.
ROTATED_ON_GPU = 3e9


def workloads(device: torch.device) -> list[Workload]:
    steps = [decoding(*shape, device) for shape in SHAPES[device.type]]
    if device.type == "cpu":
        return [replace(step, variants=in_16_bits(step.ours, device)) for step in steps]
    drafts = [_drafts(queries, device) for queries in (4, 16)]
    prompts = [_prefill(*shape, device) for shape in PROMPTS]
    served = [*steps, _uneven(device), *drafts, _mixed(device)]
    served = [replace(workload, rotated_bytes=ROTATED_ON_GPU) for workload in served]
    return [*served, *prompts, _append(device), on_host(steps[0])]


def demo(device: torch.device) -> list[Workload]:
    return []


def page_table(lengths: list[int], page: int, device: torch.device) -> Inputs:
    """A table that deals out every page once, and the lengths."""
    counts = [-(-length // page) for length in lengths]
    rows = list(torch.randperm(sum(counts), dtype=torch.int32).split(counts))
    table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return table.to(device), torch.tensor(lengths, dtype=torch.int32, device=device)


def _paged(
    name: str, shape: str, queries: tuple[int, ...], lengths: list[int], device: torch.device, **options: Any
) -> Workload:
    ours: Contender = partial(surekern.paged_attention, **options)
    pages = sum(-(-length // PAGE) for length in lengths)

    def make_inputs() -> Inputs:
        caches = (random(device, pages, PAGE, KV_HEADS, SIZE) for _ in range(2))
        return random(device, *queries, HEADS, SIZE), *caches, *page_table(lengths, PAGE, device)

    def error(q: Any, k_cache: Any, v_cache: Any, table: Any, kv_lens: Any) -> float:
        """Of the first sequence's last queries and the last head."""
        count = min(queries[1] if len(queries) == 2 else 1, CHECKED_QUERIES)
        last = (0, slice(-count, None)) if len(queries) == 2 else (slice(0, 1),)
        keys, values = (
            doubles(cache[table[0], :, -1:].flatten(0, 1)[None, : lengths[0]]) for cache in (k_cache, v_cache)
        )
        expected = surekern.reference.attention(doubles(q[last][None, :, -1:]), keys, values, causal=True)
        return relative_error(ours(q, k_cache, v_cache, table, kv_lens)[last][None, :, -1:], expected)

    moved_bytes = 2 * sum(lengths) * KV_HEADS * SIZE * value_type(device).itemsize
    return Workload(name, shape, make_inputs, ours, {}, error, moved_bytes=moved_bytes)


def _unpaged(call: Any) -> Any:
    """The same bytes as a dense cache."""

    def attend(q: Any, k_cache: Any, v_cache: Any, *_: Any) -> Any:
        return call(q, *(cache.view(len(q), -1, KV_HEADS, SIZE) for cache in (k_cache, v_cache)))

    return attend


def _in_float8(q: Any, k_cache: Any, v_cache: Any, *rest: Any) -> Inputs:
    return q, k_cache.to(torch.float8_e4m3fn), v_cache.to(torch.float8_e4m3fn), *rest


def _with_wide_table(q: Any, k_cache: Any, v_cache: Any, table: Any, kv_lens: Any) -> Inputs:
    return q, k_cache, v_cache, torch.nn.functional.pad(table, (0, 9 * table.shape[1])), kv_lens


def _on_pages_of(page: int) -> Variant:
    def prepare(q: Any, k_cache: Any, v_cache: Any, _: Any, kv_lens: Any) -> Inputs:
        caches = (cache.view(-1, page, KV_HEADS, SIZE) for cache in (k_cache, v_cache))
        return q, *caches, *page_table(kv_lens.tolist(), page, q.device)

    return Variant(surekern.paged_attention, prepare=prepare)


def _within_99_kb(*inputs: Any) -> Any:
    """As on the GPUs with the least shared memory."""
    _core.act_as_smallest_gpu(True)
    try:
        return surekern.paged_attention(*inputs)
    finally:
        _core.act_as_smallest_gpu(False)


def decoding(batch: int, keys: int, device: torch.device) -> Workload:
    step = _paged("decoding", label(batch, keys), (batch, 1), [keys] * batch, device)
    name, backend = ("cuDNN", SDPBackend.CUDNN_ATTENTION) if device.type == "cuda" else ("SDPA", None)
    variants = {
        "dense": Variant(_unpaged(surekern.attention)),
        "float8": Variant(step.ours, prepare=_in_float8),
        "pages of 1": _on_pages_of(1),
        "wide table": Variant(step.ours, prepare=_with_wide_table),
        "99 KB": Variant(_within_99_kb),
        "invariant": Variant(partial(surekern.paged_attention, batch_invariant=True)),
    }
    return replace(step, peers={name: _unpaged(partial(sdpa, backend=backend))}, variants=variants)


def _uneven(device: torch.device) -> Workload:
    """Beside an even batch, whose time is scaled to the same bytes."""
    batch = len(UNEVEN)
    even = sum(UNEVEN) // (batch * PAGE) * PAGE

    def evened(q: Any, k_cache: Any, v_cache: Any, *_: Any) -> Inputs:
        return q, k_cache, v_cache, *page_table([even] * batch, PAGE, device)

    uneven = _paged(
        "decoding, uneven", f"{max(UNEVEN)} among {label(batch - 1, min(UNEVEN))}", (batch, 1), UNEVEN, device
    )
    return replace(uneven, variants={"even": Variant(uneven.ours, sum(UNEVEN) / (batch * even), evened)})


def _drafts(queries: int, device: torch.device) -> Workload:
    batch, keys = SERVED
    drafts = _paged(f"{queries} queries", label(batch, keys), (batch, queries), [keys] * batch, device)
    return replace(drafts, variants={"99 KB": Variant(_within_99_kb)})


def _mixed(device: torch.device) -> Workload:
    batch, keys = SERVED
    counts = [1] * (batch - 1) + [keys // 4]
    offsets = torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
    name = f"decoding, and a chunk of {counts[-1]}"
    return _paged(name, label(batch, keys), (sum(counts),), [keys] * batch, device, cu_seqlens_q=offsets)


def _prefill(batch: int, length: int, device: torch.device) -> Workload:
    prefill = _paged("prefill", label(batch, length), (batch, length), [length] * batch, device)
    variants = {
        "dense": Variant(_unpaged(partial(surekern.attention, causal=True))),
        "float8": Variant(prefill.ours, prepare=_in_float8),
        "pages of 1": _on_pages_of(1),
        "pages of 256": _on_pages_of(256),
    }
    return replace(prefill, moved_bytes=0, variants=variants)


def _append(device: torch.device) -> Workload:
    batch, length = PROMPTS[0]

    def make_inputs() -> Inputs:
        news = [random(device, batch, length, KV_HEADS, SIZE) for _ in range(2)]
        caches = [torch.zeros_like(new).view(-1, PAGE, KV_HEADS, SIZE) for new in news]
        return *news, *caches, *page_table([length] * batch, PAGE, device)

    def error(k: Any, v: Any, k_cache: Any, v_cache: Any, table: Any, kv_lens: Any) -> float:
        surekern.append_kv(k, v, k_cache, v_cache, table, kv_lens)
        return relative_error(v_cache[table[-1]].flatten(0, 1), doubles(v[-1]))

    moved_bytes = 4 * batch * length * KV_HEADS * SIZE * value_type(device).itemsize
    return Workload(
        "append_kv", label(batch, length), make_inputs, surekern.append_kv, {}, error, moved_bytes
    )
