"""The device, stream and seeds of a call that has no array to tell its framework."""

import re
import secrets
import sys
from typing import Any

from surekern._streams import override

CPU = -1


def device_number(function: str, device: Any) -> int:
    """From "cpu", "cuda", "cuda:1" or a framework's device, to the binding's numbering."""
    if hasattr(device, "platform"):  # JAX
        return CPU if device.platform == "cpu" else int(device.local_hardware_id)
    if type(device).__module__.startswith("cupy") and hasattr(device, "id"):
        return int(device.id)
    if not isinstance(device, str) and type(device).__module__ != "torch":
        raise TypeError(
            f"{function}: device is of type {type(device).__name__}, but must be a device or its name"
        )
    match = re.fullmatch(r"(cpu|cuda)(?::(\d{1,4}))?", str(device))
    if match is None:
        raise ValueError(f'{function}: device is {str(device)!r}, but must be "cpu", "cuda" or "cuda:N"')
    if match[1] == "cpu":
        return CPU
    if match[2] is not None:
        return int(match[2])
    if torch := _torch_on_gpu():
        return int(torch.cuda.current_device())
    return int(sys.modules["cupy"].cuda.runtime.getDevice()) if "cupy" in sys.modules else 0


def current_stream(device: int) -> int | None:
    """`sk.stream`'s, or else the current one of PyTorch or CuPy, if either has left the default stream."""
    if device == CPU or override.handle is not None:
        return override.handle
    if (torch := _torch_on_gpu()) and (handle := torch.cuda.current_stream(device).cuda_stream):
        return int(handle)
    return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr) if "cupy" in sys.modules else None


def fresh_seeds(count: int) -> list[int]:
    """From PyTorch's generator if it is imported, so that `torch.manual_seed` holds."""
    if torch := sys.modules.get("torch"):
        return list(torch.randint(2**63 - 1, (count,), device="cpu").tolist())
    return [secrets.randbits(64) for _ in range(count)]


def _torch_on_gpu() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None
