"""One type of model, patched against unpatched."""

import copy
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch

import surekern
from helpers.tiny_models import tiny_config, tiny_model
from surekern.transformers import patch

FUNCTIONS = [
    *("attention", "varlen_attention", "causal_conv1d", "causal_conv1d_update"),
    *("rms_norm", "layer_norm", "gated_rms_norm", "rope", "gated_activation"),
    *("selective_scan", "gated_delta_rule"),
]
# Of an array's largest value, in float32.
TOLERANCE = 2e-4
LENGTH, LONG, PADDING, NEW_TOKENS = 20, 300, 7, 4


@dataclass
class Report:
    model_type: str
    unbuilt: str = ""
    compared: int = 0
    promised: set = field(default_factory=set)
    """The functions that `patch` named, for modules that then ran."""
    served: set = field(default_factory=set)
    left: set = field(default_factory=set)
    not_run: dict = field(default_factory=dict)
    """The checks that the unpatched model fails, and how."""
    differences: list = field(default_factory=list)


def _batch(model, side=None, shape=(2, LENGTH)):
    ids = torch.randint(3, 100, shape, generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[-1, {"left": slice(PADDING), "right": slice(-PADDING, None), None: slice(0)}[side]] = 0
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def _logits(model, shape):
    return {"logits": model(input_ids=_batch(model, shape=shape)["input_ids"], use_cache=False).logits}


def _padded(model, side):
    batch = _batch(model, side)
    return {"logits": model(**batch, use_cache=False).logits[batch["attention_mask"].bool()]}


def _generated(model, side, **options):
    def dictate(ids, scores):
        """So that a tie cannot send the two models different ways."""
        return torch.where(
            torch.arange(scores.shape[1], device=scores.device) == ids.shape[1], 0.0, -torch.inf
        ).expand_as(scores)

    options |= {"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True, "logits_processor": [dictate]}
    return {"logits": torch.stack(model.generate(**_batch(model, side), **options).logits)}


def _gradients(model):
    batch = _batch(model, "left")
    kept = batch["attention_mask"].bool()
    try:
        with torch.enable_grad():
            logits = model.train().requires_grad_()(**batch, use_cache=False).logits
            torch.nn.functional.cross_entropy(logits[kept], batch["input_ids"][kept]).backward()
        return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    finally:
        model.eval().requires_grad_(False).zero_grad()


def _recorded(model):
    output = model(**_batch(model), use_cache=False, output_attentions=True, output_hidden_states=True)
    return {
        f"{name}[{layer}]": each
        for name in ("attentions", "hidden_states")
        for layer, each in enumerate(output.get(name) or ())
        if isinstance(each, torch.Tensor)
    }


CHECKS = {
    "logits": partial(_logits, shape=(2, LENGTH)),
    "long logits": partial(_logits, shape=(1, LONG)),
    "left padding": partial(_padded, side="left"),
    "right padding": partial(_padded, side="right"),
    "no cache": partial(_generated, side="left", use_cache=False),
    "dynamic cache": partial(_generated, side=None, use_cache=True),
    "dynamic cache, padded": partial(_generated, side="left", use_cache=True),
    "static cache, padded": partial(_generated, side="left", use_cache=True, cache_implementation="static"),
    "recorded outputs": _recorded,
    "gradients": _gradients,
}
# `attn_implementation="surekern"` must agree with one of the model's own, which do not always agree.
CHECKS_BY_NAME = CHECKS.keys() - {"recorded outputs"}


def compare(model_type, device):
    report = Report(model_type)
    with torch.no_grad(), _watching(report):
        try:
            config = tiny_config(model_type)
            models = [tiny_model(config).to(device)]
            _run(CHECKS["logits"], models[0])
            if models[0].config._attn_implementation != "eager":
                models.append(tiny_model(config, "eager").to(device))
        except Exception as error:
            report.unbuilt = _summary(error)
            return report
        results = [_compare_patched(report, model) for model in models]
        _compare_by_name(report, config, device, results)
    # A patch that does nothing would agree too. Only rope may stay the model's own without a warning.
    idle = report.promised - report.served - {"rope"}
    if idle and not any("leaves" in each for each in report.left):
        report.differences.append(f"patch reports {', '.join(sorted(idle))}, but never calls it")
    return report


def _compare_patched(report, model):
    """Returns the unpatched model's results."""
    patched, results = copy.deepcopy(model), {}
    for path, functions in patch(patched).items():
        patched.get_submodule(path).register_forward_pre_hook(
            lambda *_, names=functions: report.promised.update(names.split(", "))
        )
    for name, check in CHECKS.items():
        label = f"{name} ({model.config._attn_implementation})"
        try:
            expected = _run(check, model)
            if any(each.isnan().any() for each in expected.values()):
                raise ArithmeticError("it gives NaN")
        except Exception as error:
            report.not_run[label] = _summary(error)
        else:
            results[name] = expected
            _compare_one(report, label, check, patched, [expected])
    return results


def _compare_by_name(report, config, device, results):
    try:
        model = tiny_model(config, "surekern").to(device)
    except (KeyError, ValueError) as error:  # the model picks its classes by the implementation's name
        report.not_run["by name"] = _summary(error)
        return
    for name in CHECKS:
        if name in CHECKS_BY_NAME and (own := [each[name] for each in results if name in each]):
            _compare_one(report, f"{name} (by name)", CHECKS[name], model, own)


def _compare_one(report, label, check, model, right_results):
    try:
        actual = _run(check, model)
        differences = [difference_between(actual, expected) for expected in right_results]
    except Exception as error:
        if 'attn_implementation="surekern" cannot be used' in str(error):
            report.left.add(str(error))
            return
        differences = [_summary(error)]
    report.compared += 1
    if all(differences):
        report.differences.append(f"{label}: {differences[0]}")


def difference_between(actual, expected):
    """In words, or None if the two dictionaries of arrays agree."""
    if actual.keys() != expected.keys():
        return f"only one has {min(actual.keys() ^ expected.keys())}"
    sizes = {
        name: each.nan_to_num(0, 0, 0).abs().max().item() for name, each in expected.items() if each.numel()
    }
    for name, size in sizes.items():
        # A gradient that is exactly 0, as a key bias's is, holds only the rounding of larger terms.
        bound = TOLERANCE * max(size, 0.01 * max(sizes.values()))
        if actual[name].shape != expected[name].shape:
            return f"{name} has another shape"
        if not torch.allclose(actual[name], expected[name], rtol=0, atol=bound):
            error = (actual[name] - expected[name]).abs().max()
            return f"{name} is off by {error:.2g}, and its largest value is {size:.2g}"
    return None


def _run(check, model):
    torch.manual_seed(2)  # for any dropout or noise
    return check(model)


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


@contextmanager
def _watching(report):
    """Notes surekern's calls and warnings, and keeps a GPU's float32 exact."""

    def noted(name, function, *args, **kwargs):
        report.served.add(name)
        return function(*args, **kwargs)

    with ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        for name in FUNCTIONS:
            stack.enter_context(
                mock.patch.object(surekern, name, partial(noted, name, getattr(surekern, name)))
            )
        yield
    messages = {str(each.message) for each in caught}
    # One check asks every model for its weights.
    report.left |= {
        each for each in messages if each.startswith("surekern") and "weights are asked" not in each
    }
