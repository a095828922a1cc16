"""Sampling for a server, whose requests keep their settings on the device."""

from collections.abc import Sequence
from numbers import Integral as _Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surekern import _core
from surekern._draws import DRAWS as _DRAWS
from surekern._draws import run_draws as _run_draws
from surekern._frameworks import ambient as _ambient
from surekern._frameworks.lists import DEFAULTS as _DEFAULTS
from surekern._frameworks.lists import completed as _completed
from surekern._frameworks.lists import host_array as _host_array
from surekern._frameworks.states import NumberedMemory as _NumberedMemory
from surekern._operation import Array
from surekern._operation import Kind as _Kind
from surekern._operation import Operation as _Operation

__all__ = ["Sampler"]

_MOST_SLOTS = 2**24
_HOST_DEVICES = (1, 3)  # DLPack's numbers for ordinary and pinned memory
_SETUP = _core.Function("Sampler.setup", [])
_SETTINGS = {name: _Kind[kind] for name, kind in _SETUP.fields if name not in ("slots", "state")}
_SAMPLE = _Operation("Sampler.sample", _DRAWS, differentiable=False)
# Pickles are a stored format: every later release must open each version. `top_p` is the decayed value.
_STORED_VERSION = 1
_STORED_ARRAYS = (*_SETTINGS, "initial_top_p", "stream")


class Sampler:
    """Keeps the sampling settings of up to `max_slots` requests on `device`.

    `device` is "cpu", "cuda", "cuda:1" or a framework's device. Logits may come from any framework on it.
    Threads may share a sampler on different slots. A copy, or a pickled sampler once it is loaded, has memory
    of its own on the same device, and goes on with the same draws. Making either waits for the device.

    Examples:
        >>> sampler = sk.Sampler(256, "cuda")
        >>> sampler.setup([3, 17], top_p=[0.9, 0.5], seed=[1, 2])
        >>> tokens = sampler.sample(logits, [3, 17])
    """

    def __init__(self, max_slots: int, device: Any = "cpu") -> None:
        if not isinstance(max_slots, _Integral):
            raise TypeError(
                f"Sampler: max_slots is of type {type(max_slots).__name__}, but must be an integer"
            )
        if not 1 <= max_slots <= _MOST_SLOTS:
            raise ValueError(f"Sampler: max_slots is {max_slots}, but must be from 1 to {_MOST_SLOTS}")
        self._max_slots: int = int(max_slots)
        self._device: int = _ambient.device_number("Sampler", device)
        self._memory: _NumberedMemory = _NumberedMemory(self._max_slots, self._device)

    def setup(
        self,
        slots: Sequence[int],
        *,
        temperature: float | Sequence[float | None] | None = 1.0,
        top_k: int | Sequence[int | None] | None = 0,
        top_p: float | Sequence[float | None] | None = 1.0,
        min_p: float | Sequence[float | None] | None = 0.0,
        seed: int | Sequence[int | None] | None = None,
        step: int | Sequence[int | None] | None = 0,
        top_p_decay: float | Sequence[float | None] | None = 1.0,
        top_p_min: float | Sequence[float | None] | None = 1e-6,
        top_p_reset_id: int | Sequence[int | None] | None = -1,
    ) -> None:
        """Start requests in these distinct slots. Settings left out are reset, and other slots keep running.

        Each setting is one value for all the slots, or a list with one for each. One seed for all gives each
        slot its own stream, as `sample` does each row, and `seed=None` draws one a slot. For any other
        setting, None is the default. Both hold within a list too.

        After each token, a slot's `top_p` returns to its first value if the token is `top_p_reset_id`,
        and otherwise becomes `max(top_p * top_p_decay, min(top_p_min, its first value))`.

        It takes effect after the `sample` calls before it and before those after it, and does not wait.
        """
        numbers = _on_host("Sampler.setup", "slots", _Kind.INTEGERS, slots)
        if seed is None:
            seed = _ambient.fresh_seeds(numbers.size)
        elif isinstance(seed, (list, tuple)) and any(each is None for each in seed):
            fresh = _ambient.fresh_seeds(len(seed))
            seed = [new if each is None else each for each, new in zip(seed, fresh, strict=True)]
        given = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "seed": seed,
            "step": step,
            "top_p_decay": top_p_decay,
            "top_p_min": top_p_min,
            "top_p_reset_id": top_p_reset_id,
        }
        arguments = {"slots": numbers, "state": self._memory}
        for name, setting in given.items():
            values = _on_host(
                "Sampler.setup", name, _SETTINGS[name], _DEFAULTS[name] if setting is None else setting
            )
            # A number goes as a number, so that an error does not call it an element.
            arguments[name] = values if values.ndim else values.item()
        _SETUP.run(_ambient.current_stream(self._device), None, arguments)

    def sample(
        self,
        logits: Array,
        slots: Sequence[int] | Array | None = None,
        *,
        logprobs: str | None = None,
        out: Array | tuple[Array, Array] | None = None,
    ) -> Any:
        """Draw row i with the settings of `slots[i]`, then advance that slot's step and `top_p`.

        By default row i has slot i. A negative slot is padding, and gives token -1. No slot may appear twice.
        `logprobs` and `out` are as in `sample`. A captured graph draws anew at each replay.
        """
        return _run_draws(_SAMPLE, {"logits": logits, "state": self._memory, "slots": slots}, logprobs, out)

    def inspect(self, slots: Sequence[int]) -> dict[str, NDArray[Any]]:
        """Each setting's values in these slots, with the current `top_p` and `step`. Waits for the device."""
        types = {_Kind.REALS: np.float32, _Kind.INTEGERS: np.int64, _Kind.COUNTERS: np.uint64}
        arrays = self._memory.inspect(_on_host("Sampler.inspect", "slots", _Kind.INTEGERS, slots))
        return {name: np.array(arrays[name], types[kind]) for name, kind in _SETTINGS.items()}

    def __getstate__(self) -> dict[str, Any]:
        slots = self._memory.used_slots()
        arrays = self._memory.inspect(np.array(slots, np.int64))
        ours = ("_max_slots", "_device", "_memory")
        return {
            "version": _STORED_VERSION,
            "max_slots": self._max_slots,
            "device": "cpu" if self._device == _ambient.CPU else f"cuda:{self._device}",
            "slots": slots,
            "settings": {name: arrays[name] for name in _STORED_ARRAYS},
            "attributes": {name: value for name, value in vars(self).items() if name not in ours},
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["version"] > _STORED_VERSION:
            raise ValueError(
                f"Sampler: this pickle has version {stored['version']}, but this release of surekern reads "
                f"up to {_STORED_VERSION}; upgrade it"
            )
        # Not through `self`, since a subclass may give these other arguments.
        Sampler.__init__(self, stored["max_slots"], stored["device"])
        settings = dict(stored["settings"])
        top_p, stream = settings.pop("top_p"), settings.pop("stream")
        Sampler.setup(self, stored["slots"], top_p=settings.pop("initial_top_p"), **settings)
        self._memory.resume(stored["slots"], top_p, stream)
        vars(self).update(stored["attributes"])


def _on_host(function: str, name: str, kind: _Kind, values: Any) -> NDArray[Any]:
    if hasattr(values, "__dlpack_device__"):
        if values.__dlpack_device__()[0] not in _HOST_DEVICES:
            raise ValueError(f"{function}: {name} is on a GPU, but must be a number or a list on the host")
        values = values.tolist()
    label = f"{function}: {name}"
    return _host_array(label, kind, _completed(label, name, values))
