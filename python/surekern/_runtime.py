"""Facts about this build and machine, and the one process-wide setting."""

import operator
from pathlib import Path
from typing import Any

from surekern import _core

# Far more than any machine has; OpenMP ends the process if it cannot start a thread.
_MOST_THREADS = 4096


def set_num_threads(n: int) -> None:
    """Let each CPU call use up to `n` threads. Results do not depend on it."""
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"set_num_threads: n is of type {type(n).__name__}, but must be an integer") from None
    if not 1 <= n <= _MOST_THREADS:
        raise ValueError(f"set_num_threads: n is {n}, but must be from 1 to {_MOST_THREADS}")
    _core.set_num_threads(n)


def get_num_threads() -> int:
    """The most threads that a CPU call uses. At first, OpenMP's default (`OMP_NUM_THREADS`)."""
    return _core.get_num_threads()


def get_include() -> str:
    """The folder to put on a compiler's include path for `<surekern/norm.cuh>` and the other headers."""
    return str(Path(_core.__file__).parent / "include")


def get_cmake_dir() -> str:
    """The value of `surekern_DIR` with which CMake's `find_package(surekern)` finds this installation."""
    return str(Path(_core.__file__).parent / "share" / "cmake" / "surekern")


def info() -> dict[str, Any]:
    """The `version`, `instruction_set`, `threads`, `cuda_architectures` built and CUDA `devices` seen."""
    return {
        "version": _core.version,
        "instruction_set": _core.instruction_set,
        "threads": get_num_threads(),
        "cuda_architectures": [
            name for entry in _core.cuda_architectures.split() for name in _targets(entry)
        ],
        "devices": [
            {"device": f"cuda:{number}", "name": name, "compute_capability": f"{major}.{minor}"}
            for number, (name, major, minor) in enumerate(_core.visible_gpus())
        ],
    }


def _targets(architecture: str) -> list[str]:
    """From CMake's notation to nvcc's: "80" is machine code and PTX, "80-real" and "80-virtual" one each."""
    number, _, kind = architecture.partition("-")
    if not number[0].isdigit():
        return [architecture]
    return [f"sm_{number}"] * (kind != "virtual") + [f"compute_{number}"] * (kind != "real")
