"""A call together with its backward pass, so that one test body holds both to a guarantee."""

from random import Random

import pytest
import torch

from helpers.arrays import map_arguments
from helpers.cases import CASES, WITH_GRADIENTS
from helpers.gradients import assert_accurate, gradients, leaves_of, random_like
from helpers.random_calls import BUILDERS, Choices

every_function = pytest.mark.parametrize("name", dict.fromkeys(case.name for case in CASES))


class Call:
    def __init__(self, case, args, kwargs):
        self.case, self.args, self.kwargs = case, args, kwargs
        self.has_gradients = case in WITH_GRADIENTS and "out_scale" not in kwargs
        self.changes = random_like(case.call(args, kwargs)) if self.has_gradients else []

    @classmethod
    def of(cls, case, *arguments):
        return cls(case, *case.arguments(*arguments))

    @classmethod
    def varied(cls, name, random, device, **options):
        random = Random(random) if isinstance(random, int) else random
        case = next(case for case in CASES if case.name == name)
        return cls(case, *BUILDERS[name](Choices(random, device, **options)))

    def __repr__(self):
        def brief(value):
            return (value.dtype, tuple(value.shape), value.stride()) if hasattr(value, "shape") else value

        keywords = {name: brief(value) for name, value in self.kwargs.items()}
        return f"{self.case.name}({list(map(brief, self.args))}, {keywords})"

    def run(self):
        """The results, then the gradients."""
        results = self.case.call(self.args, self.kwargs)
        if not self.has_gradients:
            return results
        return *results, *gradients(self.case.function, self.args, self.kwargs, self.changes)

    def assert_right(self, found):
        count = len(self.changes) or len(found)
        self.case.assert_right(found[:count], self.args, self.kwargs, atol=2e-5)
        if not self.has_gradients:
            return
        if not any(change.numel() for change in self.changes):
            assert len(found) - count == len(leaves_of(self.args, self.kwargs))
            assert not any(gradient.any() for gradient in found[count:])
            return
        kwargs = {name: value for name, value in self.kwargs.items() if name != "batch_invariant"}
        # PyTorch's part runs on the CPU, where a GPU's sanitizers do not slow it.
        args, kwargs = map_arguments(lambda v: v.cpu() if torch.is_tensor(v) else v, self.args, kwargs)
        ours, changes = ([value.cpu() for value in values] for values in (found[count:], self.changes))
        assert_accurate(ours, self.case.name, args, kwargs, changes, any_size=True)
