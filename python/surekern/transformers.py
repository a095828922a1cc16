"""Running Hugging Face transformers models on surekern's kernels.

`patch` swaps one model's norms, convolutions, scans, attention, rope and gated MLPs. Importing this module
also registers `attn_implementation="surekern"`, for the attention alone.
"""

import warnings

from surekern._extras import require_extra as _require_extra

_require_extra("transformers", "surekern.transformers")

import torch

from surekern._transformers import classes as _classes
from surekern._transformers import patching as _patching
from surekern._transformers.families.attention.by_name import IMPLEMENTATION as _IMPLEMENTATION
from surekern._transformers.migration import migrate as _migrate

__all__ = ["patch", "unpatch"]


def patch(model: torch.nn.Module) -> dict[str, str]:
    """Make `model` use surekern for the layers that it knows, in place.

    Parameters, hooks, the state dict and the config stay as they are, and so do other models. Returns the
    name of each module that changed, with the surekern function that it now calls. What surekern cannot do
    exactly is left alone, with a warning: here, or at the call if it depends on the call. The model's
    continuous batching, such as `generate_batch`, then runs on `append_kv` and `paged_attention`.

    Examples:
        >>> surekern.transformers.patch(model)["model.norm"]
        'rms_norm'
    """
    modules = _modules_of("patch", model)
    plans, left = {}, dict[str, set[str]]()
    for name, module in modules.items():
        if not _is_covered(module):
            plans[name], reasons = _patching.examine(module)
            for reason in reasons:
                left.setdefault(reason, set()).add(type(module).__name__)
    _warn("patch", left)

    # The modules that make masks or tables of angles, or hand down the marks of documents, only help these.
    served = {function for plan in plans.values() for function in _patching.functions_of(plan)}
    needs_help = not served.isdisjoint(["attention", "rope", "selective_scan"])
    replaced = {}
    for name, plan in plans.items():
        before, after = _functions(modules[name]), ", ".join(_patching.functions_of(plan))
        if after or (plan and needs_help):
            _patching.apply(modules[name], plan)
        if after and after != before:
            replaced[name] = after
    return replaced


def unpatch(model: torch.nn.Module) -> dict[str, str]:
    """Give `model` its own code back, in place.

    Returns the name of each module that changed, with the surekern function that it called.

    Examples:
        >>> surekern.transformers.unpatch(model)["model.norm"]
        'rms_norm'
    """
    restored, left = {}, dict[str, set[str]]()
    for name, module in _modules_of("unpatch", model).items():
        if getattr(getattr(module, "config", None), "_attn_implementation", None) == _IMPLEMENTATION:
            reason = f'the config names "{_IMPLEMENTATION}"; choose another with set_attn_implementation'
            left[reason] = {"the attention"}
        if _is_covered(module):
            left.setdefault(f"{_patching.WRAPPED} since", set()).add(type(module).__name__)
            continue
        if functions := _functions(module):
            restored[name] = functions
        _patching.apply(module, ())
    _warn("unpatch", left)
    return restored


def _modules_of(function: str, model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        kind = type(model).__name__
        raise TypeError(f"{function}: model is of type {kind}, but must be a torch.nn.Module")
    for module in model.modules():
        _migrate(module)
    return dict(model.named_modules())


def _functions(module: torch.nn.Module) -> str:
    return ", ".join(_patching.functions_of(_classes.plan_of(type(module))))


def _is_covered(module: torch.nn.Module) -> bool:
    """Whether it was patched, and has since been given another library's class or `forward`."""
    has_forward = "forward" in vars(module) and bool(_classes.plan_of(type(module)))
    return has_forward or _classes.is_under_another_class(type(module))


def _warn(function: str, left: dict[str, set[str]]) -> None:
    for reason, kinds in left.items():
        names = ", ".join(sorted(kinds))
        warnings.warn(f"surekern.transformers.{function} left {names} alone: {reason}", stacklevel=3)
