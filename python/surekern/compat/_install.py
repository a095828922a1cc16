"""Giving a stand-in the import name and the metadata of its original."""

import importlib
import pkgutil
import sys
from importlib.metadata import Distribution, DistributionFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any


class _Metadata(Distribution, DistributionFinder):
    """Libraries such as transformers ask `importlib.metadata` whether a package is there, and how new."""

    def __init__(self, name: str, distribution: str, version: str) -> None:
        self._distribution = distribution
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n"
            "Summary: surekern's stand-in\n",
            "top_level.txt": name,
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path

    def find_spec(self, *_: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list[Distribution]:
        wanted = getattr(context, "name", None) or self._distribution
        return [self] if wanted.lower().replace("_", "-") == self._distribution else []


def take_name(package: ModuleType, distribution: str) -> str | None:
    """Returns the name, unless another package has it."""
    parent, _, name = package.__name__.rpartition(".")
    if name in sys.modules and sys.modules[name] is not None:
        return name if sys.modules[name] is package else None
    spec = find_spec(name)
    # A mere folder of that name, such as an unbuilt checkout's parent, has no origin.
    if spec is not None and spec.origin is not None:
        return None
    below = [module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    for path in (package.__name__, *below):
        sys.modules[path.removeprefix(f"{parent}.")] = importlib.import_module(path)
    sys.meta_path.append(_Metadata(name, distribution, package.__version__))
    return name
