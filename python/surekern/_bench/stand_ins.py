"""Workloads for `surekern.compat` and the SDPA stand-in. Each one's peer is the function that it calls."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

import surekern
from surekern._bench import scan, scan_peers
from surekern._bench.workload import Contender, Inputs, Workload, both_passes, label, random
from surekern.compat import causal_conv1d, fla, flash_attn, mamba_ssm
from surekern.nn.functional import scaled_dot_product_attention


class Sizes(NamedTuple):
    batch: int
    length: int
    decoding_batch: int
    # Heads and channels follow from it, as in a model.
    width: int


SIZES = {"cuda": Sizes(4, 4096, 128, 4096), "cpu": Sizes(1, 512, 8, 1024)}
DOCUMENTS_A_ROW = 4
PAGE = 16


def workloads(device: torch.device) -> list[Workload]:
    sizes = SIZES[device.type]
    return [
        row for rows in (_attention, _cached, _convolution, _scans, _steps) for row in rows(sizes, device)
    ]


def demo(device: torch.device) -> list[Workload]:
    return []


def _row(
    name: str,
    shape: str,
    make_inputs: Callable[[], Inputs],
    stand_in: Contender,
    own: Contender,
    **options: Any,
) -> Workload:
    """The other families check `own` against float64."""

    def error(*inputs: torch.Tensor) -> float:
        found, expected = (call(*map(torch.clone, inputs)).float() for call in (stand_in, own))
        return float((found - expected).abs().max() / expected.abs().max())

    return Workload(name, shape, make_inputs, stand_in, {"own function": own}, error, **options)


def _with_both_passes(row: Workload, like: int = 0) -> list[Workload]:
    """The result is like that input."""

    def make_inputs() -> Inputs:
        inputs = row.make_inputs()
        return *inputs, torch.randn_like(inputs[like])

    trained = both_passes(row, lambda *inputs: row.error(*inputs[:-1]))
    return [row, replace(trained, make_inputs=make_inputs)]


def _heads(sizes: Sizes) -> tuple[int, int]:
    return max(sizes.width // 128, 1), max(sizes.width // 512, 1)


def _documents(sizes: Sizes, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """As `seq_idx`, and as offsets."""
    tokens = torch.arange(sizes.batch * sizes.length + 1, dtype=torch.int32, device=device)
    each = sizes.length // DOCUMENTS_A_ROW
    return (tokens[:-1] // each % DOCUMENTS_A_ROW).view(sizes.batch, -1), tokens[::each].clone()


def _attention(sizes: Sizes, device: torch.device) -> list[Workload]:
    (heads, kv_heads), tokens, offsets = _heads(sizes), sizes[:2], _documents(sizes, device)[1]
    shape, longest = f"{label(*tokens)}, {heads}/{kv_heads}", sizes.length // DOCUMENTS_A_ROW
    cos, sin = torch.randn(2, sizes.length, 64, device=device)
    causal = partial(surekern.attention, causal=True)

    def padded() -> Inputs:
        return tuple(random(device, *tokens, count, 128) for count in (heads, kv_heads, kv_heads))

    def sdpa(*arrays: torch.Tensor) -> torch.Tensor:
        q, k, v = (array.transpose(1, 2) for array in arrays)
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    dense = partial(_row, shape=shape, make_inputs=padded, own=causal, is_sustained=True)
    return [
        *_with_both_passes(
            dense("flash_attn_func", stand_in=partial(flash_attn.flash_attn_func, causal=True))
        ),
        dense("scaled_dot_product_attention", stand_in=sdpa),
        _row(
            "flash_attn_varlen_func",
            shape,
            lambda: tuple(array.flatten(0, 1) for array in padded()),
            lambda q, k, v: flash_attn.flash_attn_varlen_func(
                q, k, v, offsets, offsets, longest, longest, causal=True
            ),
            lambda q, k, v: surekern.varlen_attention(q, k, v, offsets, max_seqlen_q=longest, causal=True),
            is_sustained=True,
        ),
        _row(
            "apply_rotary_emb",
            f"{label(*tokens)}, {heads}",
            lambda: padded()[:1],
            lambda x: flash_attn.layers.rotary.apply_rotary_emb(x, cos, sin),
            lambda x: surekern.rope(x, None, cos, sin)[0],
        ),
    ]


def _cached(sizes: Sizes, device: torch.device) -> list[Workload]:
    (heads, kv_heads), batch, keys = _heads(sizes), sizes.decoding_batch // 2, sizes.length
    rows = torch.arange(batch, dtype=torch.int32, device=device)
    pages = torch.randperm(batch * keys // PAGE, device=device).int().view(batch, -1)
    zeros, before, after = (torch.full_like(rows, length) for length in (0, keys - 1, keys))
    cos, sin = torch.randn(2, keys, 64, device=device)

    def row(name: str, is_paged: bool = False, turns: bool = False, **given: Any) -> Workload:
        table, places = (pages, (pages.numel(), PAGE)) if is_paged else (rows[:, None], (batch, keys))

        def make_inputs() -> Inputs:
            new = (random(device, batch, 1, count, 128) for count in (heads, kv_heads, kv_heads))
            return *new, *(random(device, *places, kv_heads, 128) for _ in range(2))

        def own(q: Any, k: Any, v: Any, k_cache: Any, v_cache: Any) -> Any:
            if turns:
                q, k = surekern.rope(q, k, cos, sin, positions=before[:, None], interleaved=True)
            surekern.append_kv(k, v, k_cache, v_cache, table, after)
            return surekern.paged_attention(q, k_cache, v_cache, table, after)

        def stand_in(q: Any, k: Any, v: Any, k_cache: Any, v_cache: Any) -> Any:
            return flash_attn.flash_attn_with_kvcache(
                q, k_cache, v_cache, k, v, cache_seqlens=before, **given
            )

        shape = f"{label(batch, keys)}, {heads}/{kv_heads}"
        return _row(f"flash_attn_with_kvcache{name}", shape, make_inputs, stand_in, own)

    return [
        row(""),
        row(
            ", pages and rotary", is_paged=True, turns=True, block_table=pages, rotary_cos=cos, rotary_sin=sin
        ),
        row(", cache_leftpad", cache_leftpad=zeros),
        row(", that and cache_batch_idx", cache_leftpad=zeros, cache_batch_idx=rows),
    ]


def _convolution(sizes: Sizes, device: torch.device) -> list[Workload]:
    (numbers, offsets), channels = _documents(sizes, device), 2 * sizes.width
    shape, batch = label(sizes.batch, channels, sizes.length), 8 * sizes.decoding_batch
    seen = torch.zeros(batch, dtype=torch.int32, device=device)
    convolve = partial(causal_conv1d.causal_conv1d_fn, activation="silu")
    update = partial(causal_conv1d.causal_conv1d_update, activation="silu")
    own, own_update = (
        partial(function, activation="silu")
        for function in (surekern.causal_conv1d, surekern.causal_conv1d_update)
    )

    def sequences() -> Inputs:
        return random(device, *sizes[:2], channels).mT, random(device, channels, 4), random(device, channels)

    def steps() -> Inputs:
        return tuple(
            random(device, *shape) for shape in [(batch, channels), (batch, channels, 4), (channels, 4)]
        )

    def packed(x: Any, *filters: Any) -> Any:
        return own(x.mT.flatten(0, 1), *filters, cu_seqlens=offsets).unflatten(0, sizes[:2]).mT

    step = partial(_row, shape=label(batch, channels), make_inputs=steps, own=own_update)
    return [
        *_with_both_passes(_row("causal_conv1d_fn", shape, sequences, convolve, own)),
        *_with_both_passes(
            _row("causal_conv1d_fn, seq_idx", shape, sequences, partial(convolve, seq_idx=numbers), packed)
        ),
        step("causal_conv1d_update", stand_in=update),
        step("causal_conv1d_update, circular", stand_in=partial(update, cache_seqlens=seen)),
    ]


def _scan_heads(sizes: Sizes) -> dict[str, tuple[int, int]]:
    heads, groups = _heads(sizes)
    return {
        "Mamba-2": (4 * heads, groups),
        "delta rule": (heads, heads),
        "Mamba-1": (sizes.width * 5 // 4, 1),
    }


def _scans(sizes: Sizes, device: torch.device) -> list[Workload]:
    numbers, offsets = _documents(sizes, device)

    def row(name: str, kind: str, stand_in: Contender, own: Contender | None = None) -> Workload:
        heads, groups = _scan_heads(sizes)[kind]

        def make_inputs() -> Inputs:
            inputs = scan.KINDS[kind].inputs(sizes[:2], heads, groups, device)
            return scan.time_last(*inputs) if kind == "Mamba-1" else inputs

        own = own or partial(scan.KINDS[kind].scan, surekern)
        return _row(name, f"{label(*sizes[:2])}, {heads}/{groups}", make_inputs, stand_in, own)

    def mamba2(x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any, **options: Any) -> Any:
        return mamba_ssm.mamba_chunk_scan_combined(
            x, dt, A, B, C, 256, D, dt_bias=dt_bias, dt_softplus=True, **options
        )

    def packed(*inputs: Any) -> Any:
        tokens = (array.flatten(0, 1) if array.ndim > 1 else array for array in inputs)
        return scan.KINDS["Mamba-2"].scan(surekern, *tokens, cu_seqlens=offsets).unflatten(0, sizes[:2])

    def delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
        return fla.chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]

    norm_shape, group = (*sizes[:2], 2 * sizes.width), sizes.width // 4
    return [
        *_with_both_passes(row("mamba_chunk_scan_combined", "Mamba-2", mamba2)),
        *_with_both_passes(
            row("mamba_chunk_scan_combined, seq_idx", "Mamba-2", partial(mamba2, seq_idx=numbers), packed)
        ),
        *_with_both_passes(
            row("selective_scan_fn", "Mamba-1", partial(scan_peers.mamba1_scan, mamba_ssm.selective_scan_fn))
        ),
        *_with_both_passes(row("chunk_gated_delta_rule", "delta rule", delta_rule), like=2),
        _row(
            "rmsnorm_fn",
            label(*norm_shape),
            lambda: (
                random(device, *norm_shape),
                random(device, *norm_shape),
                random(device, norm_shape[-1]),
            ),
            lambda x, z, weight: mamba_ssm.rmsnorm_fn(x, weight, None, z, 1e-6, group, False),
            partial(surekern.gated_rms_norm, group_size=group),
        ),
    ]


def _steps(sizes: Sizes, device: torch.device) -> list[Workload]:
    def row(name: str, kind: str, stand_in: Contender) -> Workload:
        (heads, groups), batch, of_kind = _scan_heads(sizes)[kind], sizes.decoding_batch, scan.KINDS[kind]

        def make_inputs() -> Inputs:
            state = torch.randn(batch, heads, *of_kind.state, device=device)
            return *of_kind.inputs((batch, 1), heads, groups, device), state

        def own(*inputs: Any) -> Any:
            return of_kind.update(surekern, *inputs[:-1], state=inputs[-1])

        return _row(name, f"{batch}, {heads}/{groups}", make_inputs, stand_in, own)

    selective = partial(scan_peers.in_their_shapes, mamba_ssm.selective_state_update)
    return [
        row("selective_state_update, Mamba-2", "Mamba-2", selective),
        row("selective_state_update, Mamba-1", "Mamba-1", selective),
        row(
            "fused_recurrent_gated_delta_rule",
            "delta rule",
            partial(scan_peers.fla_step, fla.fused_recurrent_gated_delta_rule),
        ),
    ]
