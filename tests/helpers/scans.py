"""Inputs for the scans, and their measure of accuracy."""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import LAYOUTS, Poisoned, as_tuple, randn
from helpers.checks import reference, run

KINDS = ["mamba2", "mamba1", "delta"]
every_kind = pytest.mark.parametrize("kind", KINDS)
every_option = pytest.mark.parametrize(
    "option", ["none", "bias", "softplus", "limit", "gate", "skip by column"]
)
NO_EXTRAS = {"D": None, "gate": None, "dt_bias": None}
WITH_TOKENS = {"x", "dt", "B", "C", "gate", "resets", "q", "k", "v", "g", "beta"}


@dataclass(frozen=True)
class Scan:
    """A call's arguments by name, without those for sequences and states."""

    kind: str
    arguments: dict

    @classmethod
    def random(cls, kind, tokens, device, dtype, heads=4, groups=2, size=None, entries=None):
        """`tokens` are the leading axes. Decays are from weak to strong, as in a trained model."""
        size = size or {"mamba2": 64, "mamba1": 1, "delta": 32}[kind]
        entries = entries or (16 if kind == "mamba1" else 64)

        def values(*shape, dtype=dtype):
            return randn(*shape, device=device, dtype=dtype)

        v, q, k = values(*tokens, heads, size), *(values(*tokens, groups, entries) for _ in range(2))
        rates = -torch.logspace(-2, 0.5, heads).to(device)
        if kind == "delta":
            g = torch.nn.functional.softplus(values(*tokens, heads, dtype=torch.float32) - 1) * rates
            beta = (2 * values(*tokens, heads, dtype=torch.float32).sigmoid()).to(dtype)
            return cls(kind, {"q": q, "k": k, "v": v, "g": g, "beta": beta, "l2_norm": True})
        arguments = {"x": v, "dt": values(*tokens, heads), "A": rates, "B": k, "C": q, "dt_softplus": True}
        arguments |= {"D": values(heads), "dt_bias": values(heads, dtype=torch.float32) - 2}
        if kind == "mamba1":
            arguments["A"] = rates[:, None] * torch.arange(1, entries + 1, device=device)
            arguments["gate"] = values(*tokens, heads, size)
        return cls(kind, arguments)

    def __getitem__(self, name):
        return self.arguments[name]

    def __or__(self, changes):
        return replace(self, arguments=self.arguments | changes)

    @property
    def values(self):
        return self["v" if self.kind == "delta" else "x"]

    @property
    def name(self):
        return "gated_delta_rule" if self.kind == "delta" else "selective_scan"

    @property
    def update_name(self):
        return "gated_delta_update" if self.kind == "delta" else "selective_state_update"

    def map_tokens(self, change):
        return self | {
            name: change(array)
            for name, array in self.arguments.items()
            if name in WITH_TOKENS and array is not None
        }

    def at(self, *index):
        return self.map_tokens(lambda array: array[index])

    def states(self, rows, dtype=torch.float32):
        heads, size = self.values.shape[-2:]
        shape = (self["k"].shape[-1], size) if self.kind == "delta" else (size, self["B"].shape[-1])
        return randn(rows, heads, *shape, device=self.values.device, dtype=dtype)

    def __call__(self, **options):
        return getattr(sk, self.name)(**self.arguments, **options)

    def update(self, state, **options):
        return getattr(sk, self.update_name)(**self.arguments, state=state, **options)

    def check(self, **options):
        """Also into poisoned outputs. Returns the outputs and the new state."""
        if "slots" in options:  # which leave the other rows of a given state_out alone
            results = self(**options, return_state=True, out=Poisoned(self.values).array)
        else:
            results = run(self.name, **self.arguments, **options, return_state=True)
        assert_accurate(
            results, reference(self.name, **self.arguments, **options, return_state=True), self.values.dtype
        )
        return results

    def check_update(self, state, **options):
        expected = reference(self.update_name, **self.arguments, state=state, **options, return_state=True)
        results = self.update(state, **options, return_state=True)
        assert results[1] is state
        assert_accurate(results, expected, self.values.dtype)
        return results[0]


def with_log_decays(scan, by_head):
    """The same for every token."""
    by_head = torch.tensor(by_head, device=scan.values.device)
    if scan.kind == "delta":
        return scan | {"g": by_head.expand_as(scan["g"])}
    A = by_head if scan.kind == "mamba2" else by_head[:, None].expand_as(scan["A"])
    return scan | NO_EXTRAS | {"A": 16 * A, "dt": torch.full_like(scan["dt"], 1 / 16), "dt_softplus": False}


def with_one_key(scan, beta):
    """A unit key that every type holds exactly, and no decay."""
    key = scan["k"][:, :1].sign() * (torch.arange(128, device=scan.values.device) < 64) / 8
    keys = key.expand_as(scan["k"])
    return scan | {
        "q": keys,
        "k": keys,
        "beta": torch.full_like(scan["beta"], beta),
        "g": None,
        "l2_norm": False,
    }


def with_one_option(scan, option):
    shape, like = scan.values.shape, {"device": scan.values.device}
    bare = {"dt": scan["dt"].abs(), "dt_softplus": False} | NO_EXTRAS
    chosen = {
        "none": {},
        "bias": {"dt_bias": scan["dt_bias"].abs()},
        "softplus": {"dt": scan["dt"].float(), "dt_softplus": True},
        "limit": {"dt": scan["dt"], "dt_limit": (0.1, 0.7)},
        "gate": {"gate": randn(*shape, **like, dtype=scan.values.dtype)},
        "skip by column": {"D": randn(*shape[2:], **like)},
    }
    return scan | bare | chosen[option]


def with_resets(scan, tokens):
    """At these tokens of the first row, and one token later in each further row."""
    shape = scan.values.shape[:-2]
    first = torch.zeros(shape[-1], dtype=torch.bool, device=scan.values.device)
    first[list(tokens)] = True
    return scan | {"resets": torch.stack([first.roll(row) for row in range(shape[:-1].numel())]).view(shape)}


def with_long_memory(scan):
    return scan | (
        {"g": scan["g"] / 100, "beta": scan["beta"] / 30} if scan.kind == "delta" else {"A": scan["A"] / 30}
    )


def offsets_of(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def time_last(array):
    return array.movedim(1, -1).contiguous().movedim(-1, 1)


every_other_layout = pytest.mark.parametrize(
    "layout",
    [*LAYOUTS[1:], time_last],
    ids=["offset", "padded", "odd rows", "spread", "transposed", "time last"],
)


def bound_for(dtype):
    return 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps


def root_mean_square(values):
    return np.sqrt(np.square(values).mean()) if values.size else 0.0


def assert_accurate(results, expected, dtype, least_size=0.0):
    """The root mean square of the error, over that of the float64 recurrence or `least_size`."""
    for actual, wanted in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert actual.shape == wanted.shape
        error = actual.double().cpu().numpy() - np.asarray(wanted, np.float64)
        size = max(root_mean_square(np.asarray(wanted, np.float64)), least_size)
        assert root_mean_square(error) <= bound_for(dtype) * size
