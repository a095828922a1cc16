"""The attention family: the usual shapes of fmha.py, and other kinds of call against their limit."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

import surekern
from surekern._bench import decode, fmha
from surekern._bench.workload import (
    ROTATED_BYTES,
    Contender,
    Inputs,
    Variant,
    Workload,
    doubles,
    random,
    relative_error,
)

demo = fmha.demo
_causal = partial(surekern.attention, causal=True)


class Call(NamedTuple):
    """Causal, with the last query at the last key."""

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    size: int = 128
    # The columns of the keys that are the values too.
    latent: int | None = None
    page: int | None = None

    @property
    def flops(self) -> float:
        scores = self.batch * self.heads * self.queries * (self.keys - (self.queries - 1) / 2)
        return 2 * scores * (self.size + (self.latent or self.size))

    @property
    def elements(self) -> int:
        of_queries = self.queries * self.heads * (self.size + (self.latent or self.size))
        return self.batch * (of_queries + self.keys * self.kv_heads * self.size * (1 if self.latent else 2))

    def __str__(self) -> str:
        sizes = f"{self.size}/{self.latent}" if self.latent else self.size
        return f"{self.batch}, {self.queries} on {self.keys}, {self.heads}/{self.kv_heads}, {sizes}"


CHUNKS = [Call(1, 512, 65536, 8, 1), Call(1, 128, 32768, 32, 8), Call(1, 32, 32768, 32, 8)]
STEPS = [Call(64, 1, 4096, 128, 1, page=16), Call(32, 1, 4096, 16, 2, 512, page=16)]
LATENT_STEPS = [Call(64, 1, 4096, heads, 1, 576, latent=512, page=64) for heads in (16, 128)]
INVARIANT_STEPS = [Call(64, 1, 4096, 64, 8, 64, page=16), Call(1, 1, 131072, 32, 8, page=16)]
WIDE, SINGLE = Call(2, 4096, 4096, 8, 8, 512), Call(2, 4096, 4096, 16, 16)
MASKED = Call(8, 2048, 2048, 16, 16, 64)
SHARP, SHARPNESS = Call(4, 4096, 4096, 32, 8), (4, 12)
SWEPT_QUERIES = 1, 2, 4, 8, 16, 17, 32, 48, 64, 100, 128, 129, 256, 400, 512, 1024, 1500, 2304, 4096
SWEPT_SIZES = 32, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 576
SWEPT_GROUPS = 1, 2, 4, 7, 8, 16, 32, 48, 64, 71, 128
SWEPT_KEYS = 32768
MASK_BLOCK = 128
CHECKED_QUERIES = 16


def workloads(device: torch.device) -> list[Workload]:
    usual = fmha.workloads(device)
    if device.type == "cpu":
        return usual
    flash, efficient = (
        {"SDPA flash": SDPBackend.FLASH_ATTENTION},
        {"SDPA efficient": SDPBackend.EFFICIENT_ATTENTION},
    )
    return [
        *usual,
        *(_beside(flash, _workload("chunk", call, device), call) for call in CHUNKS),
        *(_workload("decoding", call, device) for call in STEPS),
        *(_latent(call, device) for call in LATENT_STEPS),
        *(_invariant(call, device) for call in INVARIANT_STEPS),
        _beside(efficient, _workload("wide heads", WIDE, device), WIDE),
        _beside(efficient, _workload("float32", SINGLE, device, torch.float32), SINGLE),
        *(_masked(name, device) for name in ("full bias", "lowest float", "sparse blocks")),
        *(_sharp(factor, device) for factor in SHARPNESS),
    ]


def sweep(device: torch.device) -> list[Workload]:
    if device.type == "cpu":
        return []
    keys = SWEPT_KEYS
    sweeps = {
        ("a long context, 32/8 heads", "queries"): {n: Call(1, n, keys, 32, 8) for n in SWEPT_QUERIES},
        ("prefill", "head size"): {n: Call(2, keys // 8, keys // 8, 16, 4, n) for n in SWEPT_SIZES},
        ("decoding", "head size"): {n: Call(32, 1, keys // 8, 16, 2, n, page=16) for n in SWEPT_SIZES},
        ("decoding, one KV head", "heads"): {n: Call(64, 1, keys // 8, n, 1, page=16) for n in SWEPT_GROUPS},
    }
    return [
        replace(_workload(name, call, device), swept=(axis, value))
        for (name, axis), calls in sweeps.items()
        for value, call in calls.items()
    ]


def _prompt(device: torch.device) -> Inputs:
    return fmha.dense(fmha.PROMPT, {}, device).make_inputs()


def _make_inputs(call: Call, device: torch.device, dtype: torch.dtype) -> Inputs:
    rows = (call.batch * call.keys // call.page, call.page) if call.page else (call.batch, call.keys)
    q = random(device, call.batch, call.queries, call.heads, call.size).to(dtype)
    k = random(device, *rows, call.kv_heads, call.size).to(dtype)
    v = k[..., : call.latent] if call.latent else torch.randn_like(k)
    if dtype == torch.float32:  # with all of its digits
        q, k = torch.randn_like(q), torch.randn_like(k)
    return q, k, v, *(decode.page_table([call.keys] * call.batch, call.page, device) if call.page else ())


def _error(ours: Contender, options: dict[str, Any], q: Any, k: Any, v: Any, *table: Any) -> float:
    """Of the last queries of the last sequence and head."""
    keys, values = ((x[table[0][-1], :, -1:].flatten(0, 1) if table else x[-1, :, -1:])[None] for x in (k, v))
    last = slice(-1, None), slice(-CHECKED_QUERIES, None), slice(-1, None)
    expected = surekern.reference.attention(doubles(q[last]), doubles(keys), doubles(values), **options)
    return relative_error(ours(q, k, v, *table)[last], expected)


def _workload(name: str, call: Call, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Workload:
    ours = partial(surekern.paged_attention if call.page else surekern.attention, causal=True)
    moved_bytes = call.elements * dtype.itemsize
    return Workload(
        name,
        str(call),
        partial(_make_inputs, call, device, dtype),
        ours,
        {},
        partial(_error, ours, {"causal": True}),
        moved_bytes=moved_bytes,
        flops=call.flops,
        at_dense_rate=Variant(_causal, call.flops / fmha.PROMPT.flops, _prompt),
        is_sustained=True,
        rotated_bytes=decode.ROTATED_ON_GPU if call.page else ROTATED_BYTES,
    )


def _beside(backends: dict[str, SDPBackend], workload: Workload, call: Call) -> Workload:
    """SDPA aligns a causal mask at the first key, so a chunk gets none, and under 1% more scores."""
    causal = call.queries == call.keys
    peers: dict[str, Contender] = {
        name: partial(fmha.sdpa, backend=each, is_causal=causal) for name, each in backends.items()
    }
    return replace(workload, peers=peers)


def _latent(call: Call, device: torch.device) -> Workload:
    step = _workload("latent decoding", call, device)
    small_pages = Variant(
        step.ours, prepare=lambda *_: _make_inputs(call._replace(page=16), device, torch.bfloat16)
    )
    return replace(step, variants={"pages of 16": small_pages})


def _invariant(call: Call, device: torch.device) -> Workload:
    step = _workload("invariant decoding", call, device)
    ours = partial(step.ours, batch_invariant=True)
    return replace(
        step, ours=ours, error=partial(_error, ours, {"causal": True}), variants={"plain": Variant(step.ours)}
    )


def _masked(name: str, device: torch.device) -> Workload:
    """The limit counts every score."""
    batch, length, _, heads, *_ = MASKED
    if name == "full bias":
        mask = random(device, batch, heads, length, length)
    elif name == "lowest float":
        mask = (
            torch.full((batch, 1, length, length), torch.finfo(torch.bfloat16).min, device=device)
            .triu(1)
            .bfloat16()
        )
    else:
        count = length // MASK_BLOCK
        blocks = torch.rand(count, count, generator=torch.Generator().manual_seed(0)) < 1 / 5
        mask = blocks.fill_diagonal_(True).repeat_interleave(MASK_BLOCK, 0).repeat_interleave(MASK_BLOCK, 1)
        mask = mask.to(device)[None, None]
    last = mask[-1:, -1:, -CHECKED_QUERIES:]
    checked = doubles(last) if mask.is_floating_point() else last.cpu().numpy()
    workload, ours = _workload(name, MASKED, device), partial(surekern.attention, mask=mask)
    assert workload.at_dense_rate
    flops = MASKED.flops * 2 * length / (length + 1)
    return replace(
        workload,
        ours=ours,
        error=partial(_error, ours, {"mask": checked}),
        peers={"cuDNN": partial(fmha.sdpa, backend=SDPBackend.CUDNN_ATTENTION, attn_mask=mask)},
        variants={"plain": Variant(surekern.attention)},
        moved_bytes=workload.moved_bytes + mask.nbytes,
        flops=flops,
        at_dense_rate=workload.at_dense_rate._replace(work_ratio=flops / fmha.PROMPT.flops),
    )


def _sharp(factor: int, device: torch.device) -> Workload:
    calm = _workload(f"q times {factor}", SHARP, device)

    def make_inputs() -> Inputs:
        q, *others = calm.make_inputs()
        return q * factor, *others

    plain = Variant(calm.ours, prepare=lambda q, *others: (q / factor, *others))
    return replace(calm, make_inputs=make_inputs, variants={"plain": plain})
