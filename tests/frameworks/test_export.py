"""torch.export. The programs in stored/ were saved by an earlier release, and must load in every later one.

So never replace them, and never change a line of stored/schemas.txt: add one.
"""

import copy
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import randn
from helpers.cases import CASES, of_arrays
from helpers.checks import assert_close, assert_same_bits
from helpers.gradients import gradients
from helpers.programs import run_python
from surekern._frameworks import torch_operators

STORED = Path(__file__).parent / "stored"
SAVED_BY = (2, 13)  # PyTorch's version


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arrays):
        return self.function(*arrays)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def block(kernels, x, weight, state, angles):
    """What the stored programs compute. `x` is (2, length, 32), and `state` is advanced in place."""
    y, x = kernels.add_rms_norm(x, x, weight, eps=1e-3)
    heads = y.reshape(2, -1, 4, 8)
    q, k = kernels.rope(heads, heads[:, :, :2], angles, angles[:, :, [1, 0]], interleaved=True)
    y = kernels.attention(q, k, heads[:, :, 2:], causal=True, window=(2, 0), kv_starts=[0, 1], softcap=9.0)
    y = kernels.selective_scan(y, y[..., 0], -abs(weight[:4]), k, k, dt_softplus=True)
    y = kernels.gated_activation(x, y.reshape(2, -1, 32), activation="gelu")
    taps = weight.reshape(32, 1) * angles[0]
    last, state = kernels.causal_conv1d_update(y[:, -1], state, taps, return_state=True)
    return y, last, kernels.sample(last, temperature=0.5, top_k=1, seed=3)


def arrays_for_block(length):
    return torch.randn(2, length, 32), torch.randn(32), torch.randn(2, 32, 1), torch.randn(2, 1, 2)


def test_stored_programs_load_in_a_fresh_process_and_give_the_references_results(tmp_path):
    arrays, programs = arrays_for_block(7), sorted(STORED.glob("*.pt2"))
    try:
        for path in programs:
            torch.export.load(path)
    except Exception as error:
        if torch.__version__ >= SAVED_BY:
            raise
        pytest.skip(f"this PyTorch cannot read what a later one saved: {error}")
    torch.save(arrays, tmp_path / "arrays.pt")
    run_python(f"""
        import torch
        import surekern.nn

        runs = []
        for path in {list(map(str, programs))}:
            arrays = torch.load("{tmp_path}/arrays.pt")
            runs.append((*torch.export.load(path).module()(*arrays), arrays[2]))
        torch.save(runs, "{tmp_path}/runs.pt")
    """)
    runs = torch.load(tmp_path / "runs.pt")
    assert len(runs) == len(programs) == 2
    y, last, _ = block(sk.reference, *(array.numpy() for array in arrays))
    for run in runs:
        for found, expected in zip(run, (y, last, np.argmax(last, -1), y[:, -1, :, None]), strict=True):
            assert_close(found, expected, rtol=1e-4, atol=1e-4)


def is_compatible(old, new):
    """Whether every call by the old schema means the same by the new."""
    arguments, returns = (re.escape(part) for part in old.partition("(")[2].split(") -> "))
    return bool(re.fullmatch(rf"[\w:]+\({arguments}(, [^,=]+=[^,]+)*\) -> {returns}", new))


def test_every_operator_still_takes_what_it_has_ever_taken():
    schemas = [each for each in torch._C._jit_get_all_schemas() if each.name.startswith("_surekern::")]
    current = {each.name: str(each) for each in schemas if "_later" not in each.name}
    pinned = (STORED / "schemas.txt").read_text().splitlines()
    for line in pinned:
        assert is_compatible(line, current[line.partition("(")[0]]), (
            "list a new input in its Operation's added"
        )
    assert set(current.values()) - set(pinned) == set(), "add these lines to stored/schemas.txt"


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ("f(Tensor x, bool a, Tensor? b=None) -> Tensor", True),
        ("f(Tensor x, bool a, Tensor? b) -> Tensor", False),
        ("f(Tensor x, Tensor? b=None, bool a=False) -> Tensor", False),
        ("f(Tensor x, bool b) -> Tensor", False),
        ("f(Tensor x, int a) -> Tensor", False),
        ("f(Tensor(x!) x, bool a) -> Tensor", False),
        ("f(Tensor x) -> Tensor", False),
        ("f(Tensor x, bool a) -> (Tensor, Tensor)", False),
    ],
)
def test_only_a_last_argument_with_a_default_is_compatible(new, verdict):
    assert is_compatible("f(Tensor x, bool a) -> Tensor", new) == verdict


def test_an_added_input_comes_last_and_may_be_left_out(device):
    """As if rms_norm had begun with only its rows, its weight and eps."""
    operation = copy.copy(sk.norm._RMS_NORM)
    operation.identifier = f"rms_norm_later_{device}"
    operation.added = {"weight_offset": 0.0, "bias": None, "out_scale": None}
    torch_operators.register(operation)
    returning, writing = (
        getattr(torch.ops._surekern, operation.identifier + end) for end in ("", "_writing")
    )
    first = "f(Tensor? x, Tensor? weight, Scalar? eps"
    assert is_compatible(f"{first}) -> Tensor", str(returning.default._schema))
    assert is_compatible(f"{first}, Tensor(out!)? out) -> ()", str(writing.default._schema))

    def write(x, pool, *added):
        writing(x, weight, 0.1, pool[1], *added)
        return pool[1]

    x, weight, bias = (randn(*shape, device=device) for shape in ((3, 8), (8,), (8,)))
    for added, options in [((), {}), ((1.0, bias), {"weight_offset": 1.0, "bias": bias})]:
        expected = sk.rms_norm(x, weight, eps=0.1, **options)
        assert_same_bits(returning(x, weight, 0.1, *added), expected)
        for function in (write, torch.compile(write, fullgraph=True, backend="aot_eager")):
            assert_same_bits(function(x, x.new_zeros(2, 3, 8), *added), expected)
        assert_same_bits(
            gradients(returning, [x, weight, 0.1, *added], {}, [x]),
            gradients(sk.rms_norm, [x, weight], {"eps": 0.1, **options}, [x]),
        )


def test_every_function_is_exported_saved_and_loaded(device):
    calls = [of_arrays(case, *case.arguments(device)) for case in CASES]
    given, eager = ([[x.clone() for x in arrays] for _, arrays in calls] for _ in range(2))

    def call_all(*lists):
        return [function(arrays) for (function, _), arrays in zip(calls, lists, strict=True)]

    program = reloaded(torch.export.export(Calling(call_all), tuple(arrays for _, arrays in calls)))
    for found, expected in zip([*program(*given), *given], [*call_all(*eager), *eager], strict=True):
        assert_same_bits(tuple(found), tuple(expected))


@pytest.mark.parametrize("strict", [False, True])
def test_a_loaded_program_has_gradients_though_its_example_needed_none(strict, device):
    def attend(q):
        return sk.attention(sk.rms_norm(q), q, q, causal=True)

    q = randn(2, 5, 2, 8, device=device)
    program = reloaded(torch.export.export(Calling(attend), (q,), strict=strict))
    (expected,) = gradients(attend, [q], {}, [q])
    assert_same_bits(gradients(program, [q], {}, [q]), expected)
    assert_same_bits(torch.func.vjp(program, q)[1](q), expected)
    with pytest.raises(NotImplementedError, match="no forward mode"):
        torch.func.jvp(program, (q,), (q,))


@pytest.mark.parametrize("strict", [False, True])
def test_a_sampler_cannot_be_exported(strict):
    sampler = sk.Sampler(2)
    with pytest.raises((TypeError, RuntimeError), match="a sampler changes its own state"):
        torch.export.export(
            Calling(lambda logits: sampler.sample(logits)), (torch.ones(2, 9),), strict=strict
        )
