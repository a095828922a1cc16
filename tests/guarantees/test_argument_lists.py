"""Whatever follows from an `Args`' list of fields agrees with it, or fails loudly."""

import inspect

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.cases import CASES
from surekern import norm
from surekern._frameworks import run
from surekern._operation import OPERATIONS, PER_ROW, Kind, Operation, Output

PUBLIC = [operation for operation in OPERATIONS if hasattr(sk, operation.name)]
ARRAYS = (Kind.ARRAY, Kind.UPDATED_ARRAY, *PER_ROW)


@pytest.mark.parametrize("operation", PUBLIC, ids=lambda operation: operation.name)
def test_the_table_of_cases_passes_an_array_for_every_argument_that_takes_one(operation):
    passed = set()
    for case in (case for case in CASES if case.name == operation.name):
        args, kwargs = case.arguments("cpu")
        named = inspect.signature(case.function).bind(*args, **kwargs).arguments
        passed |= {name for name, value in named.items() if torch.is_tensor(value)}
    assert passed == {name for name, kind in operation.inputs.items() if kind in ARRAYS}


def test_a_call_must_pass_on_exactly_the_fields():
    arguments = dict.fromkeys(norm._RMS_NORM.kinds) | {"eps": 0.0, "weight_offset": 0.0}
    for x in (np.full(4, 3, np.float32), torch.full((4,), 3.0)):
        assert run(norm._RMS_NORM, arguments | {"x": x})["out"].tolist() == [1] * 4
        with pytest.raises(TypeError, match=r"^rms_norm: an argument was passed on that is not in the list"):
            run(norm._RMS_NORM, arguments | {"x": x, "gain": 2.0})
        with pytest.raises(
            TypeError, match=r"^rms_norm: bias is in the list of fields, but was not passed on"
        ):
            run(
                norm._RMS_NORM,
                {name: value for name, value in arguments.items() if name != "bias"} | {"x": x},
            )


@pytest.mark.parametrize(
    ("description", "name"),
    [
        ({"outputs": []}, "out"),
        ({"outputs": [Output("out"), Output("total")]}, "total"),
        ({"outputs": [Output("out", dtype_from="residual")]}, "residual"),
        ({"outputs": [Output("out")], "autocast": ("y",)}, "y"),
    ],
)
def test_a_description_that_disagrees_with_the_fields_fails_at_import(description, name):
    with pytest.raises(ImportError, match=rf"^rms_norm: .* disagree on \['{name}'\]"):
        Operation("rms_norm", **description)
