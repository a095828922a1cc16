"""Ring attention: queries stay, while keys, values and their gradients go round the ranks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from surekern import _core, fmha
from surekern._distributed import schedule
from surekern._distributed.ring import Ring
from surekern._frameworks.gradients import input_gradients
from surekern._frameworks.torch_tensors import UNSEEN, autocast, check_tensor
from surekern._frameworks.tracing import check_without_data, describe_results
from surekern._operation import Arguments
from surekern._streams import override

_NAME = "context_parallel_attention"
_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_AGREED = ("batch", "Lq", "H", "D", "Lk", "Hk", "Dv", "type", "causal", "scale")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(q: Any, k: Any, v: Any, group: Any, causal: bool, scale: float | None) -> Any:
    for name, value in (("q", q), ("k", k), ("v", v)):
        check_tensor(f"{_NAME}: {name}", value)
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"{_NAME}: there is no process group; call torch.distributed.init_process_group")
    if dist.get_rank(group) < 0:
        raise ValueError(f"{_NAME}: rank {dist.get_rank()} is not in group")
    ring = Ring(group, q.device)
    with torch.cuda.device_of(q), UNSEEN.using_stream(q, override.handle):
        q, k, v = autocast(fmha._ATTENTION, {"q": q, "k": k, "v": v}).values()
        _check(ring, q, k, v, causal, scale)
        if ring.size == 1:
            return fmha.attention(q, k, v, causal=causal, scale=scale)
        return _RingAttention.apply(q, k, v, ring, causal, scale)  # type: ignore[no-untyped-call]


def _check(ring: Ring, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: Any, scale: Any) -> None:
    """Where that costs no wait for a GPU, a mistake on any rank raises on all of them, and none hangs."""
    failure: Exception | None = None
    try:
        arguments = fmha._ATTENTION.blank | {"q": q, "k": k, "v": v, "causal": causal, "scale": scale}
        check_without_data(
            fmha._ATTENTION, arguments | describe_results(fmha._ATTENTION, arguments), q.is_cuda
        )
        for name, value in (("k", k), ("v", v)):
            if value.device != q.device:
                raise ValueError(f"{name} is on {value.device}, but q is on {q.device}")
        if causal and q.shape[1] != k.shape[1]:
            raise ValueError(f"k has {k.shape[1]} tokens, but with causal it must have q's {q.shape[1]}")
    except (TypeError, ValueError) as error:
        failure = type(error)(f"{_NAME}: {str(error).removeprefix('attention: ')}")
    may_wait = ring.wire.type == "cpu" or (
        _core.checks_gpu_values and not torch.cuda.is_current_stream_capturing()
    )
    if may_wait:
        own = [math.nan] * len(_AGREED) if failure else _facts(q, k, v, causal, scale)
        ranks = ring.gather(own)
        failure = failure or _disagreement(ranks)
    if failure:
        raise failure


def _facts(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float | None
) -> list[float]:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return [*q.shape, *k.shape[1:3], v.shape[-1], _TYPES.index(q.dtype), bool(causal), scale]


def _disagreement(ranks: list[list[float]]) -> Exception | None:
    for rank, facts in enumerate(ranks):
        if math.isnan(facts[0]):
            return ValueError(f"{_NAME}: the arguments on rank {rank} were refused; see its error")
    for rank, facts in enumerate(ranks):
        for name, *pair in zip(_AGREED, facts, ranks[0], strict=True):
            if pair[0] != pair[1]:
                here, first = (_TYPES[int(x)] if name == "type" else f"{x:.17g}" for x in pair)
                return ValueError(f"{_NAME}: {name} is {here} on rank {rank}, but {first} on rank 0")
    return None


def _balanced(ring: Ring, slices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """From this rank's slices to its early and late pieces, end to end."""
    kept, other = schedule.kept_length(slices[0].shape[1]), schedule.mirror(ring.rank, ring.size)
    pairs = zip((x[:, :kept] for x in slices), ring.swap([x[:, kept:] for x in slices], other), strict=True)
    return [
        torch.cat(pair if schedule.keeps_early_piece(ring.rank, ring.size) else pair[::-1], 1)
        for pair in pairs
    ]


def _in_slices(ring: Ring, pieces: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Undoes `_balanced`."""
    length = pieces[0].shape[1]
    kept = schedule.kept_length(length)
    is_early = schedule.keeps_early_piece(ring.rank, ring.size)
    own, foreign = (
        (slice(kept), slice(kept, None)) if is_early else (slice(length - kept, None), slice(length - kept))
    )
    returned = ring.swap([x[:, foreign] for x in pieces], schedule.mirror(ring.rank, ring.size))
    return [torch.cat([x[:, own], half], 1) for x, half in zip(pieces, returned, strict=True)]


def _visits(
    ring: Ring, k: torch.Tensor, v: torch.Tensor, causal: bool
) -> Iterator[tuple[schedule.Step, torch.Tensor, torch.Tensor]]:
    """Each step with its keys and values, while the next step's are on their way."""
    *earlier, last = schedule.steps(ring.rank, ring.size, k.shape[1], causal)
    for step in earlier:
        arrive = ring.pass_on([k, v])
        yield step, k[:, step.keys], v[:, step.keys]
        k, v = arrive()
    yield last, k[:, last.keys], v[:, last.keys]


class _RingAttention(torch.autograd.Function):
    """Parts are added in float32, in the ring's order."""

    @staticmethod
    def forward(
        context: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        ring: Ring,
        causal: bool,
        scale: float | None,
    ) -> torch.Tensor:
        if causal:
            q, k, v = _balanced(ring, (q, k, v))
        out = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=torch.float32)
        lse = q.new_full(q.shape[:-1], -math.inf, dtype=torch.float32)
        for step, keys, values in _visits(ring, k, v, causal):
            part, part_lse = fmha.attention(
                q[:, step.queries], keys, values, causal=step.causal, scale=scale, return_lse=True
            )
            so_far = out[:, step.queries], lse[:, step.queries]
            fmha.merge_attention(*so_far, part.float(), part_lse, out=so_far)
        out = out.to(q.dtype)
        context.save_for_backward(q, k, v, out, lse)
        context.call = ring, causal, scale
        return _in_slices(ring, [out])[0] if causal else out

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, out, lse = context.saved_tensors
        ring, causal, scale = context.call
        grad_out = _balanced(ring, [grad_out])[0] if causal else grad_out.contiguous()
        grad_q, *of_keys = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        arrive = None
        for step, keys, values in _visits(ring, k, v, causal):
            saved: Arguments = {
                "q": q[:, step.queries],
                "out": out[:, step.queries],
                "lse": lse[:, step.queries],
            }
            saved |= {"k": keys, "v": values, "causal": step.causal, "scale": scale, "has_other_keys": True}
            of_q, *parts = input_gradients(fmha._ATTENTION, saved, (grad_out[:, step.queries], None), "qkv")
            grad_q[:, step.queries] += of_q
            # These keys' gradients follow one step behind them, and after the last step they are home.
            of_keys = arrive() if arrive else of_keys
            for total, part in zip(of_keys, parts, strict=True):
                total[:, step.keys] += part
            arrive = ring.pass_on(of_keys, tag=1)
        assert arrive is not None
        gradients = [x.to(q.dtype) for x in (grad_q, *arrive())]
        return *(_in_slices(ring, gradients) if causal else gradients), None, None, None
