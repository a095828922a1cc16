"""The results that `sample` and `Sampler.sample` share: tokens, and their log-probabilities if asked for."""

from typing import Any

from surekern._frameworks import run
from surekern._operation import Operation, Output, output_pair

DRAWS = (
    Output("out", lambda logits: logits[:-1], ("logits",), dtype="int64"),
    Output("logprobs", lambda logits: logits[:-1], ("logits",), dtype="float32", wanted_if="logprobs_kind"),
)


def run_draws(operation: Operation, inputs: tuple[Any, ...], logprobs: Any, out: Any) -> Any:
    if logprobs is None:
        return run(operation, (*inputs, None), (out, None))[0]
    if not isinstance(logprobs, str) or logprobs not in ("raw", "filtered"):
        error = ValueError if isinstance(logprobs, str) else TypeError
        raise error(f'{operation.name}: logprobs is {logprobs!r}, but must be None, "raw" or "filtered"')
    outs = output_pair(operation.name, out, "with logprobs it must be (tokens, logprobs)")
    return tuple(run(operation, (*inputs, logprobs), outs))
