"""Gradients in PyTorch, from each operation's description of its backward pass."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from surekern._frameworks.gradients import BackwardPass, check_gradients_exist
from surekern._frameworks.torch_tensors import needing_gradient
from surekern._operation import Arguments, Operation


def refuse_in_place(operation: Operation) -> NotImplementedError:
    return operation.no_gradient(
        "a call that writes in place has none; use torch.no_grad(), or detach its arguments"
    )


class Recipe:
    """How to differentiate calls that differ only in their numbers and in what their tensors hold.

    `values` are one such call's inputs and results.
    """

    def __init__(self, operation: Operation, values: Arguments, needed: Sequence[str]) -> None:
        self.operation, self.needed, self.refusal = operation, needed, operation.why_no_gradient(values)
        self.results = [output.name for output in operation.outputs]
        self.wanted = [operation.wants(output, values) for output in operation.outputs]
        saved = {name: value for name, value in operation.to_save(values).items() if value is not None}
        self.tensors = [name for name, value in saved.items() if isinstance(value, torch.Tensor)]
        self.constants = [name for name in saved if name not in self.tensors]
        self.backward: BackwardPass | None = None

    def save(self, context: Any, values: Arguments) -> None:
        """Keep what `differentiate` needs, and no more."""
        first, value_of = values[self.results[0]], values.__getitem__
        context.set_materialize_grads(False)
        context.save_for_backward(*map(value_of, self.tensors))
        context.recipe, context.kept = self, (first.shape, first.dtype, *map(value_of, self.constants))

    def differentiate(
        self, context: Any, saved: Iterable[torch.Tensor], gradients: Sequence[torch.Tensor | None]
    ) -> list[Any]:
        """From the context's saved tensors and the results' gradients to those of the needed inputs."""
        shape, dtype, *constants = context.kept
        given = list(map(_in_memory, gradients, self.wanted))
        if given[0] is None:
            other = next((gradient for gradient in given if gradient is not None), None)
            if other is None:
                return [None] * len(self.needed)
            given[0] = other.new_zeros(shape, dtype=dtype)
        if self.backward is None:
            check_gradients_exist(self.operation, self.refusal, self.needed)
            self.backward = BackwardPass(self.operation, [*self.tensors, *self.constants], self.needed)
        return self.backward(*saved, *constants, *given)


def _in_memory(gradient: torch.Tensor | None, is_wanted: bool) -> torch.Tensor | None:
    """Some of PyTorch's derivatives are zeros that have no address."""
    if gradient is None or not is_wanted:
        return None
    if not gradient._is_zerotensor():
        return gradient
    return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)


class _PlainCall(torch.autograd.Function):
    """For plain tensors outside any tracing. An operator would cost the host several times as much.

    Each argument costs the host too, so autograd sees only the tensors that need a gradient.
    """

    @staticmethod
    def forward(context: Any, call: tuple[Recipe, Arguments], *_: torch.Tensor) -> tuple[Any, ...]:
        recipe, values = call
        recipe.save(context, values)
        results = tuple(map(values.__getitem__, recipe.results))
        context.first_strides = results[0].stride()
        return results

    @staticmethod
    def backward(context: Any, first: torch.Tensor | None, *rest: torch.Tensor | None) -> tuple[Any, ...]:
        # A sum's gradient is broadcast, and a copy takes less than a kernel would lose on that layout.
        if first is not None and 0 in first.stride():
            first = first.new_empty_strided(first.shape, context.first_strides).copy_(first)
        return None, *context.recipe.differentiate(context, context.saved_tensors, (first, *rest))


# Without `Function.apply`'s own checks, which are for torch.func.
_record: Any = super(torch.autograd.Function, _PlainCall).apply
_RECIPES: dict[tuple[Operation, bytes], Recipe] = {}


def call_with_gradient(operation: Operation, arguments: Arguments, kind: bytes) -> Arguments:
    """`kind` is from the shortcut. The results include those that only the backward pass wants."""
    recipe, values = _RECIPES.get((operation, kind)), operation.wanting_saved(arguments)
    if recipe is None and operation.writes_in_place(arguments):
        raise refuse_in_place(operation)
    operation.shortcut.launch(operation, values)
    if recipe is None:
        recipe = _RECIPES[operation, kind] = Recipe(operation, values, needing_gradient(operation, arguments))
    values.update(
        zip(recipe.results, _record((recipe, values), *map(values.__getitem__, recipe.needed)), strict=True)
    )
    return values
