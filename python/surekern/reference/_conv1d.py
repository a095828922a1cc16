from itertools import pairwise
from typing import Any

import numpy as np

from surekern.reference._numbers import Doubles, doubles, silu


def causal_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    cu_seqlens: Any = None,
    state: Any = None,
    has_state: Any = None,
    slots: Any = None,
    rewind: Any = None,
    slots_out: Any = None,
    return_state: bool = False,
) -> Any:
    x, weight = doubles(x), doubles(weight)
    y = np.zeros_like(x)
    if cu_seqlens is None:
        sequences = list(zip(x, y, strict=True))
    else:
        sequences = [(x[start:end].T, y[start:end].T) for start, end in pairwise(cu_seqlens)]
    states = np.zeros((len(sequences), x.shape[1], weight.shape[-1] - 1)) if state is None else doubles(state)
    new_states, entries = states.copy(), states.shape[-1]

    for i, (inputs, outputs) in enumerate(sequences):
        row = i if slots is None else slots[i]
        row_out = row if slots_out is None else slots_out[i]
        if row < 0 or row_out < 0:
            continue
        past = np.zeros(states.shape[1:])
        if state is not None and (has_state is None or has_state[i]):
            forgotten = 0 if rewind is None else rewind[i]
            past[:, forgotten:] = states[row, :, : entries - forgotten]
        joined = np.concatenate([past, inputs], axis=-1)
        sums = _filtered(joined, weight, inputs.shape[-1]) + (0 if bias is None else doubles(bias)[:, None])
        outputs[...] = sums if activation is None else silu(sums)
        if return_state:
            new_states[row_out] = joined[:, inputs.shape[-1] :]
    return (y, new_states) if return_state else y


def causal_conv1d_update(
    x: Any,
    state: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    slots: Any = None,
    rewind: Any = None,
    return_state: bool = False,
) -> Any:
    """Advances `state`, a NumPy array, in place."""
    options = {"activation": activation, "state": state, "slots": slots, "rewind": rewind}
    y, state[...] = causal_conv1d(np.atleast_3d(x), weight, bias, **options, return_state=True)
    y = y.reshape(np.shape(x))
    return (y, state) if return_state else y


def _filtered(inputs: Doubles, weight: Doubles, steps: int) -> Doubles:
    """The last `steps` weighted sums of each channel."""
    width = weight.shape[-1]
    oldest = inputs.shape[-1] - steps - (width - 1)
    taps = weight.reshape(len(inputs), width)
    return doubles(sum(taps[:, i, None] * inputs[:, oldest + i : oldest + i + steps] for i in range(width)))
