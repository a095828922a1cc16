"""Exact sampling from raw logits, and the verification of drafts."""

from typing import Any

from surekern._draws import DRAWS as _DRAWS
from surekern._draws import run_draws as _run_draws
from surekern._frameworks import run as _run
from surekern._operation import Array, Integers, Reals
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output
from surekern._operation import Placeholder as _Placeholder
from surekern._operation import option_pair as _option_pair

__all__ = ["filtered_probs", "sample", "verify_draft"]

_SAMPLE = _Operation("sample", _DRAWS, differentiable=False)
_FILTERED_PROBS = _Operation("filtered_probs", [_Output("out", dtype="float32")])
_VERIFY_DRAFT = _Operation(
    "verify_draft",
    [
        _Output("tokens", lambda logits: logits[:-1], ("logits",), dtype="int64"),
        _Output("counts", lambda logits: logits[:1], ("logits",), dtype="int64"),
    ],
    differentiable=False,
)


def sample(
    logits: Array,
    *,
    temperature: Reals | None = 1.0,
    top_k: Integers | None = 0,
    top_p: Reals | None = 1.0,
    min_p: Reals | None = 0.0,
    seed: Integers | None = None,
    step: Integers | None = 0,
    logprobs: str | None = None,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """Draw one token from each row of `logits`, (..., vocabulary), by the distribution of `filtered_probs`.

    Randomness is a function of `seed` and `step`, so in a loop change one of them. With one seed a row, a
    token depends only on its own row, settings, seed and step; one seed for all rows gives each row its own
    stream. `seed=None` takes a fresh seed from the framework's generator. For any other setting, None is the
    default, also within a list.

    Tokens are int64 (int32 in JAX; `out` may be either). A row with a NaN, or with only -inf, gives -1.

    `logprobs="raw"` returns `(tokens, logprobs)`, with each token's log-softmax of the logits as given, and
    `"filtered"` with its log-probability in the distribution that it was drawn from. They are float32, and
    carry no gradient. `out` is then a pair.

    Examples:
        >>> token = sk.sample(logits, temperature=0.8, top_p=0.9, seed=7, step=t)
    """
    arguments = {
        "logits": logits,
        "temperature": 1.0 if temperature is None else temperature,
        "top_k": 0 if top_k is None else top_k,
        "top_p": 1.0 if top_p is None else top_p,
        "min_p": 0.0 if min_p is None else min_p,
        "seed": _or_fresh(seed, temperature, top_k, top_p),
        "step": 0 if step is None else step,
    }
    return _run_draws(_SAMPLE, arguments, logprobs, out)


def filtered_probs(
    logits: Array,
    *,
    temperature: Reals | None = 1.0,
    top_k: Integers | None = 0,
    top_p: Reals | None = 1.0,
    min_p: Reals | None = 0.0,
    out: Array | None = None,
) -> Array:
    """The float32 distribution that `sample` draws from. Each setting is one number, or one value a row.

    In order: divide by `temperature`; keep the `top_k` highest; renormalise; keep the shortest prefix whose
    mass reaches `top_p`; drop what is under `min_p` times the highest; renormalise. Equal logits rank by
    lower id. `temperature=0` and `top_p=0` are greedy. A row with a NaN, or with only -inf, gives NaN.
    None is a setting's default, also within a list.

    Examples:
        >>> probs = sk.filtered_probs(logits, top_k=50, top_p=0.9)
    """
    arguments = {
        "logits": logits,
        "temperature": 1.0 if temperature is None else temperature,
        "top_k": 0 if top_k is None else top_k,
        "top_p": 1.0 if top_p is None else top_p,
        "min_p": 0.0 if min_p is None else min_p,
        "out": out,
    }
    return _run(_FILTERED_PROBS, arguments)["out"]


def verify_draft(
    logits: Array,
    draft: Integers,
    draft_probs: Array | None = None,
    *,
    draft_lens: Integers | None = None,
    temperature: Reals | None = 1.0,
    top_k: Integers | None = 0,
    top_p: Reals | None = 1.0,
    min_p: Reals | None = 0.0,
    seed: Integers | None = None,
    step: Integers | None = 0,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Speculative sampling. Return `(tokens, counts)`: the accepted drafts, one more token, then -1.

    `logits` are the target model's, (batch, n + 1, vocabulary), and `draft` is (batch, n). `draft_probs`,
    (batch, n, vocabulary), are the distributions that the drafts were drawn from; None means that they were
    chosen for certain. `draft_lens` or a negative id ends a sequence's drafts early.

    Each token has exactly the distribution that `sample` gives it with these settings, each of which is one
    number or one a sequence. Position i uses `step + i`, so advance `step` by n + 1, or by the count.

    Examples:
        >>> tokens, counts = sk.verify_draft(logits, draft, top_p=0.9, seed=7, step=t)
    """
    tokens, counts = _option_pair("verify_draft", "out", out, "must be (tokens, counts)")
    arguments = {
        "logits": logits,
        "draft": draft,
        "draft_probs": draft_probs,
        "draft_lens": draft_lens,
        "temperature": 1.0 if temperature is None else temperature,
        "top_k": 0 if top_k is None else top_k,
        "top_p": 1.0 if top_p is None else top_p,
        "min_p": 0.0 if min_p is None else min_p,
        "seed": _or_fresh(seed, temperature, top_k, top_p),
        "step": 0 if step is None else step,
        "tokens": tokens,
        "counts": counts,
    }
    results = _run(_VERIFY_DRAFT, arguments)
    return results["tokens"], results["counts"]


def _or_fresh(seed: Integers | None, temperature: Reals, top_k: Integers, top_p: Reals) -> Any:
    if seed is not None:
        return seed
    return 0 if _is(temperature, 0) or _is(top_p, 0) or _is(top_k, 1) else _Placeholder.FRESH_SEED


def _is(setting: Reals, number: int) -> bool:
    return isinstance(setting, (int, float)) and setting == number
