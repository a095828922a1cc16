"""Bad arguments get an error that names the cause, and change no state."""

import pytest
import torch

from helpers.checks import assert_same_bits
from helpers.scans import Scan, with_resets

# A kind, an argument, what becomes of it, and the error.
SPOILED = [
    (
        "mamba2",
        "x",
        lambda x: x[0],
        ValueError,
        r"x has shape \(9, 4, 64\), .* \(batch, length, heads, size\)",
    ),
    ("mamba2", "x", lambda x: x.repeat(1, 1, 1, 5), ValueError, "its last axis must be from 1 to 256"),
    ("mamba2", "dt", lambda dt: dt.mT, ValueError, "dt has shape .* one number for each token and head"),
    (
        "mamba2",
        "A",
        lambda A: A[:, None],
        ValueError,
        r"must be \(H,\) or \(H, N\), here \(4,\) or \(4, 64\)",
    ),
    ("mamba2", "B", lambda B: B[:, :, [0, 1, 1]], ValueError, "its 3 groups must divide x's 4 heads"),
    (
        "mamba2",
        "C",
        lambda C: C[..., :8],
        ValueError,
        r"C has shape \(2, 9, 2, 8\), but B's is \(2, 9, 2, 64\)",
    ),
    ("mamba2", "C", torch.Tensor.half, TypeError, "C is float16, but x is float32"),
    ("mamba2", "dt_limit", lambda _: (2, 1), ValueError, r"dt_limit is \(2, 1\), but must be in order"),
    (
        "mamba2",
        "dt_limit",
        lambda _: 0.5,
        TypeError,
        r"dt_limit is not a pair, but must be \(lowest, highest\)",
    ),
    (
        "mamba2",
        "resets",
        lambda flags: flags[:, 1:],
        ValueError,
        "resets has shape .* one flag for each token",
    ),
    ("mamba2", "resets", torch.Tensor.int, TypeError, "resets is int32, but must be bool"),
    ("mamba1", "resets", lambda flags: flags, ValueError, r"resets needs an A of shape \(H,\)"),
    ("mamba1", "gate", lambda gate: gate[..., 0], ValueError, "gate has shape .* x's shape"),
    ("mamba1", "state", torch.Tensor.half, TypeError, "state is float16, but must be float32"),
    ("delta", "state", lambda state: state.mT, ValueError, r"must be \(rows, 4, 64, 32\)"),
    ("delta", "beta", lambda _: None, TypeError, "beta"),
    ("delta", "g", lambda g: g[..., None], ValueError, "g has shape .* one number for each token and head"),
    ("delta", "slots", lambda _: [0, 2], ValueError, r"slots\[1\] is 2"),
    ("delta", "cu_seqlens", lambda _: [0, 9], ValueError, "because there is cu_seqlens"),
]


@pytest.mark.parametrize(
    ("kind", "name", "spoil", "error", "message"), SPOILED, ids=[row[1] for row in SPOILED]
)
def test_a_scan_names_the_cause(kind, name, spoil, error, message, device):
    scan = Scan.random(kind, (2, 9), device, torch.float32)
    state = scan.states(2)
    before = state.clone()
    scan = (with_resets(scan, [4]) if name == "resets" else scan) | {"state": state}
    with pytest.raises(error, match=message):
        (scan | {name: spoil(scan.arguments.get(name))})(state_out=state)
    assert_same_bits(state, before)


@pytest.mark.parametrize(
    ("slots_out", "message"),
    [
        ([[0, 1], [1, 2]], "slots_out"),
        ([[0], [1]], r"slots_out has shape \(2, 1\), .*\(batch, steps\)"),
        ([[0, 2], [1, 4]], "is 4"),
    ],
    ids=["shared row", "too few steps", "out of range"],
)
def test_an_update_checks_the_rows_of_its_steps(slots_out, message, device):
    scan = Scan.random("delta", (2, 2), device, torch.float32)
    pool = scan.states(4)
    before = pool.clone()
    with pytest.raises(ValueError, match=message):
        scan.update(pool, slots=[0, 1], slots_out=slots_out)
    assert_same_bits(pool, before)


def test_an_update_refuses_a_gradient(device):
    scan = Scan.random("mamba2", (1, 9), device, torch.float32)
    scan["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match="selective_state_update: a gradient is needed"):
        scan.update(scan.states(1))
