"""One forward pass on a few tokens, to learn what each layer asks of a cache and of its attention."""

from typing import Any, NamedTuple

import torch

from surekern._transformers.families.attention.layout import Layout

KEYWORD = "read_index"
"""Continuous batching hands this down to the attention. In a rehearsal, its value is the `Rehearsal`."""

_TOKENS = 4


class Layer(NamedTuple):
    module: torch.nn.Module
    terms: tuple[str, ...]
    """What its attention function applies in `generate`. See `terms_applied`."""
    window: int | None
    """The most keys that a query sees. The cache is then a ring of that many."""
    reads_pages: bool
    """Whether it attends to the very keys and values that it caches. Latent attention expands them first."""


class Rehearsal:
    """It also stands for the cache."""

    def __init__(self, layers_update: bool) -> None:
        self.layers: dict[int, Layer] = {}
        self.reasons: list[str] = []
        self._layers_update = layers_update
        self._updated: tuple[int, Any, Any] | None = None

    def update(self, key: Any, value: Any, layer_idx: int, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        kwargs["cache"] = self
        self._updated = layer_idx, key, value
        return key, value

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def own_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Those of an attention function's keywords that are not the rehearsal's."""
        if options.get("cache") is not self:
            self.reasons.append("a layer attends without the cache")
        return {name: each for name, each in options.items() if each is not self}

    def note(
        self, module: Any, arrays: tuple[Any, ...], terms: tuple[str, ...], layout: Layout | None
    ) -> None:
        """One call of an attention function, with its queries, keys and values."""
        if reason := self._add(module, arrays, terms, layout):
            self.reasons.append(reason)

    def _add(
        self, module: Any, arrays: tuple[Any, ...], terms: tuple[str, ...], layout: Layout | None
    ) -> str | None:
        query, key, value = arrays
        if layout is None or not layout.causal or layout.is_packed:
            return "a layer's mask is not just causal or a sliding window"
        if "position_bias" in terms:
            return "a layer has a position bias"
        if any(x.shape[0] != 1 or x.shape[2] != _TOKENS for x in arrays) or query.dtype != key.dtype:
            return "a layer rearranges its tokens, or mixes types"
        index, cached_key, cached_value = self._updated or (module.layer_idx, key, value)
        window = None if layout.window is None else layout.window[0] + 1
        layer = Layer(module, terms, window, key is cached_key and value is cached_value)
        if index in self.layers:
            layer = layer._replace(reads_pages=False)
            if not self._layers_update or layer != self.layers[index]._replace(reads_pages=False):
                return "a layer attends several times"
        self.layers[index] = layer
        return None


def rehearse(model: Any, layers_update: bool) -> dict[int, Layer] | str:
    """The layers by their index in the cache, in the order of their calls; or why they cannot be served.

    `layers_update` says that a layer calls the cache itself, and not its attention function.
    """
    rehearsal, positions = Rehearsal(layers_update), torch.arange(_TOKENS, device=model.device)[None]
    # With padding, transformers makes the masks that show each layer's window.
    inputs = {"input_ids": positions, "position_ids": positions, "attention_mask": (positions > 0).long()}
    try:
        with torch.no_grad():
            model(**inputs, use_cache=False, cache=rehearsal, **{KEYWORD: rehearsal})
    except Exception as error:  # whatever foreign code raises, it does not take such a call
        rehearsal.reasons.append(f"a trial on a few tokens raised {type(error).__name__}")
    if rehearsal.reasons:
        return rehearsal.reasons[0]
    windows = {index: layer.window for index, layer in rehearsal.layers.items()}
    expected = _windows_of_the_cache(model.config.get_text_config())
    if not expected or windows.keys() != expected.keys():
        return "not every layer is a patched attention with a cache of its own"
    if windows != expected:
        return "its masks and its cache disagree on a sliding window"
    return rehearsal.layers


def _windows_of_the_cache(config: Any) -> dict[int, int | None]:
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if kinds is None:
        return dict.fromkeys(range(getattr(config, "num_hidden_layers", 0)), window)
    return {index: window if kind == "sliding_attention" else None for index, kind in enumerate(kinds)}
