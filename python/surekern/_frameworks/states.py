"""Numbers that stand for the binding's stateful objects, where a traced program can hold only numbers."""

import itertools
from weakref import WeakValueDictionary

from surekern import _core

_numbers = itertools.count()
BY_NUMBER: "WeakValueDictionary[int, NumberedMemory]" = WeakValueDictionary()


class NumberedMemory(_core.SamplerMemory):
    """A number is never used again, so a program that outlives one sampler cannot reach another."""

    def __init__(self, slots: int, device: int) -> None:
        super().__init__(slots, device)
        self.number = next(_numbers)
        BY_NUMBER[self.number] = self
