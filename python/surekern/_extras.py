"""Saying what to install when an optional dependency is missing."""

from importlib.util import find_spec

_MODULES = {"torch": ("torch", "rich"), "transformers": ("torch", "transformers"), "plot": ("matplotlib",)}


def require_extra(extra: str, needed_by: str) -> None:
    missing = [module for module in _MODULES[extra] if find_spec(module) is None]
    if missing:
        raise ModuleNotFoundError(
            f"{needed_by} needs {' and '.join(missing)}. "
            f'In the folder of surekern\'s source, run: pip install ".[{extra}]"',
            name=missing[0],
        )
