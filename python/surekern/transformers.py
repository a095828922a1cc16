"""Running Hugging Face transformers models on surekern's kernels.

Importing this module registers `attn_implementation="surekern"`. `patch` also swaps norms and convolutions.
"""

import warnings

from surekern._extras import require_extra as _require_extra

_require_extra("transformers", "surekern.transformers")

import torch

from surekern._transformers import attention as _attention
from surekern._transformers import convolution as _convolution
from surekern._transformers import norms as _norms

__all__ = ["patch"]

# Patched models that were pickled whole refer to it here.
_normalise = _norms.normalise


def patch(model: torch.nn.Module) -> dict[str, str]:
    """Make `model` use surekern for the norms, attention and convolutions that it recognises, in place.

    Parameters, hooks and the state dict stay as they are, and so do other models. Returns the name of each
    module that changed, with the surekern function that it now calls. What surekern cannot do exactly is left
    alone, with a warning: here, or at the call if it depends on the call, as attention dropout does.

    >>> surekern.transformers.patch(model)["model.norm"]
    'rms_norm'
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"patch: model is of type {type(model).__name__}, but must be a torch.nn.Module")
    replaced: dict[str, str] = {}
    for family in (_norms, _convolution):
        left = set()
        for name, module in model.named_modules():
            # Another library's wrapper, or ours from an earlier call.
            own_forward = vars(module).get("forward")
            if not family.is_candidate(module) or getattr(own_forward, "func", None) in family.FORWARDS:
                continue
            found = None if own_forward else family.find_forward(module)
            if found:
                replaced[name], module.forward = found
            else:
                left.add(type(module).__name__)
        if left:
            names = ", ".join(sorted(left))
            warnings.warn(f"surekern.transformers.patch left {names} alone: {family.WHY_LEFT}", stacklevel=2)
    return replaced | _attention.switch(model)
