"""The results that `sample` and `Sampler.sample` share: tokens, and their log-probabilities if asked for."""

from typing import Any

from surekern._frameworks import run
from surekern._operation import Arguments, Operation, Output, option_pair

DRAWS = (
    Output("out", lambda logits: logits[:-1], ("logits",), dtype="int64"),
    Output("logprobs", lambda logits: logits[:-1], ("logits",), dtype="float32", wanted_if="logprobs_kind"),
)


def run_draws(operation: Operation, arguments: Arguments, logprobs: Any, out: Any) -> Any:
    arguments["logprobs_kind"] = logprobs
    if logprobs is None:
        arguments["out"], arguments["logprobs"] = out, None
        return run(operation, arguments)["out"]
    if not isinstance(logprobs, str) or logprobs not in ("raw", "filtered"):
        error = ValueError if isinstance(logprobs, str) else TypeError
        raise error(f'{operation.name}: logprobs is {logprobs!r}, but must be None, "raw" or "filtered"')
    rule = "with logprobs it must be (tokens, logprobs)"
    arguments["out"], arguments["logprobs"] = option_pair(operation.name, "out", out, rule)
    results = run(operation, arguments)
    return results["out"], results["logprobs"]
