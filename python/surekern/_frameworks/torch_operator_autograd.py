"""The operators' gradients. `torch.func` refuses those that `torch.library.register_autograd` makes.

Like the derivative of one of PyTorch's own operators, this one records a single level: each `torch.func.grad`
calls it with its own wrappers, and unwraps them when the call is passed on.
"""

from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from surekern._frameworks.torch_arguments import as_named, in_order
from surekern._frameworks.torch_autograd import Recipe
from surekern._frameworks.torch_tensors import has_tangent
from surekern._operation import PER_ROW, Operation


def refuse_forward_mode(operation: Operation, is_needed: bool) -> None:
    """An operator would drop the tangents."""
    if is_needed and operation.differentiable:
        raise operation.no_gradient("surekern has no forward mode")


def register_autograd(library: torch.library.Library, operation: Operation, operator: Any) -> None:
    names = [output.name for output in operation.outputs]

    def pass_on(keys: Any, positional: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *positional)

    def forward(context: Any, keys: Any, *positional: Any) -> Any:
        # A Function turns these off, but the levels further out have to see the call too.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            results = pass_on(keys, positional)
        values = as_named(operation, positional)
        needed = [name for name in operation.inputs if getattr(values[name], "requires_grad", False)]
        values.update(zip(names, results if len(names) > 1 else [results], strict=True))
        Recipe(operation, values, needed).save(context, values)
        return results

    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # After `torch.func.vjp` has returned, its wrappers have no memory to pass through DLPack.
        saved = map(torch._C._functorch.unwrap_if_dead, context.saved_tensors)
        recipe = context.recipe
        found = dict(zip(recipe.needed, recipe.differentiate(context, saved, gradients), strict=True))
        of_positional: list[torch.Tensor | None] = []
        for name in in_order(operation):
            of_positional += (
                [found.get(name), None] if operation.kinds[name] in PER_ROW else [found.get(name)]
            )
        return None, *of_positional

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"surekern_{operation.identifier}", (torch.autograd.Function,), methods)
    # Without `Function.apply`'s own handling of torch.func, which is for calls above the dispatcher.
    record: Any = super(torch.autograd.Function, function).apply

    def kernel(keys: Any, *positional: Any) -> Any:
        tensors = [value for value in positional if isinstance(value, torch.Tensor)]
        refuse_forward_mode(operation, any(map(has_tangent, tensors)))
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return pass_on(keys, positional)
        with enable_single_level_autograd_function():
            return record(keys, *positional)

    # These come before the kernel that `custom_op` has registered for all devices.
    for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
        library.impl(operator, kernel, key, with_keyset=True)
