"""The manager that a patched model makes for continuous batching."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.generation import continuous_batching
from transformers.generation.configuration_utils import ContinuousBatchingConfig
from transformers.generation.continuous_batching import initialization

from surekern._transformers.classes import original_of, plan_of
from surekern._transformers.families.batching.caches import served_class
from surekern._transformers.families.batching.rehearsal import Layer, rehearse
from surekern._transformers.family import Family, Served
from surekern._transformers.leaving import say_left
from surekern._transformers.rebinding import ObjectStandIn

_OwnManager: Any = continuous_batching.ContinuousBatchingManager


class _WithoutMasks(ObjectStandIn):
    """The model, for the code that sizes and allocates. That leaves the masks out only for FlashAttention."""

    def __init__(self, own: Any) -> None:
        super().__init__(own)
        self.config = copy.copy(own.config.get_text_config())
        self.config._attn_implementation_internal = "surekern, as flash"


class _Manager(_OwnManager):  # type: ignore[misc]
    served_layers: dict[int, Layer]
    model: Any

    def _create_batch_processor(self) -> Any:  # in transformers 5.17
        return self._serving(super()._create_batch_processor)

    def _build_cache_and_batch_processor(self, *args: Any) -> Any:  # in 5.27
        return self._serving(super()._build_cache_and_batch_processor, *args)

    def _serving(self, build: Callable[..., Any], *args: Any) -> Any:
        model, self.model = self.model, _WithoutMasks(self.model)
        try:
            processor = build(*args)
        finally:
            self.model = model
        processor.cache.__class__ = served_class()
        processor.cache.serve(self.served_layers)
        if model.device.type == "cuda":
            # 5.17 clears the steps' inputs on this stream, and sends the first step's at once on another.
            torch.cuda.synchronize(model.device)
        return processor


def _init_continuous_batching(
    model: Any,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> Any:
    """transformers' own, with the attention of every step on surekern's kernels."""
    own = next(original_of(kind) for kind in type(model).__mro__ if plan_of(kind)).init_continuous_batching
    arguments = model, generation_config, continuous_batching_config, workload_hints
    if kept := getattr(model, "_cached_continuous_batching_manager", None):
        with _without_flash(model) if isinstance(kept, _Manager) else nullcontext():
            return own(*arguments)
    layers = _layers_of(model)
    if isinstance(layers, str):
        say_left("continuous batching", layers)
        return own(*arguments)
    with _without_flash(model):
        manager = own(*arguments)
    manager.__class__, manager.served_layers = _Manager, layers

    settings = manager.continuous_batching_config  # a copy
    if all(layer.reads_pages and layer.window is None for layer in layers.values()):
        given = continuous_batching_config or getattr(
            manager.generation_config, "continuous_batching_config", None
        )
        settings.max_blocks_per_request = _width_of_block_table(given, workload_hints)
    for name in ("varlen_compile_config", "decode_compile_config"):
        if compiling := getattr(
            settings, name
        ):  # a step's attention breaks the graph, as FlashAttention's does
            setattr(settings, name, replace(compiling, fullgraph=False))
    return manager


def _layers_of(model: Any) -> dict[int, Layer] | str:
    kind = served_class()
    if kind is None:
        return "this release of transformers has a paged cache that surekern does not know"
    model.eval()  # as the manager is about to
    name = model.config._attn_implementation
    if not name.startswith("paged|"):
        return rehearse(model, kind.LAYERS_UPDATE)
    model.set_attn_implementation(name.removeprefix("paged|"))
    try:
        return rehearse(model, kind.LAYERS_UPDATE)
    finally:
        model.set_attn_implementation(name)


@contextmanager
def _without_flash(model: Any) -> Iterator[None]:
    """A manager switches its model to FlashAttention wherever that is installed."""
    model._supports_flash_attn = False
    try:
        yield
    finally:
        del model._supports_flash_attn


def _width_of_block_table(given: Any, workload_hints: Any) -> Any:
    """What FlashAttention would get. With a table, a step that only decodes lists pages, and not tokens."""
    settings = copy.copy(given) if isinstance(given, ContinuousBatchingConfig) else ContinuousBatchingConfig()
    initialization.resolve_using_hints(settings, workload_hints)
    initialization.resolve_without_hints(settings)
    return settings.max_blocks_per_request


@dataclass(frozen=True)
class _Batches(Served):
    def attributes(self) -> dict[str, Any]:
        return {"init_continuous_batching": _init_continuous_batching}


def _examine(module: torch.nn.Module, names: frozenset[str]) -> Served | None:
    return _Batches(None) if hasattr(type(module), "init_continuous_batching") else None


FAMILY = Family(_examine)
