"""Patched models that were pickled whole in the first stored format.

Each of their norms and mixers has a `forward` of its own: a `partial` of a function in `norms` or
`convolution`. No code of ours runs while they load, so each migrates at its first call, or in `patch` or
`unpatch`. Their configs name "surekern", which goes on serving their attention.
"""

from functools import partial

import torch

from surekern._transformers import patching

_STORED_MODULES = ("surekern._transformers.norms", "surekern._transformers.convolution")


def migrate(module: torch.nn.Module) -> None:
    if torch.compiler.is_compiling():
        return
    forward = vars(module).get("forward")
    if isinstance(forward, partial) and forward.func.__module__ in _STORED_MODULES:
        vars(module).pop("forward", None)
        patching.apply(module, patching.examine(module)[0])
