"""transformers' paged cache in our terms, in the two forms that it has had.

The cache stays transformers' own object, with a subclass for its class. A wrapper would make a cycle of
references, and transformers counts on the memory coming back as soon as it drops a cache.
"""

import inspect
from typing import Any, NamedTuple

import torch
from transformers.generation import continuous_batching

from surekern._transformers.classes import is_under_another_class, plan_of
from surekern._transformers.families.batching.rehearsal import Layer

_OwnCache: Any = continuous_batching.PagedAttentionCache
_LAYER = "_surekern_layer"
_UNPATCHED = (
    "this continuous batching manager was made for a model that surekern had patched, and has no masks for "
    "any other; make a new one, after model.destroy_cached_continuous_batching_manager()"
)


class Storage(NamedTuple):
    """One layer's part of the cache. transformers knows a token by its index in `tokens`."""

    group: int
    """The layers of a group share their indices."""
    tokens: tuple[torch.Tensor, torch.Tensor]
    """Keys and values, each (indices, 1, Hk, D): pages of one token, which may only be read."""
    pages: tuple[torch.Tensor, torch.Tensor]
    span: int
    """Page p begins at the index `p * span`."""
    sentinel: int
    """Among a ring's indices to read, it stands for a new token."""


class Sizes(NamedTuple):
    """Of a step's sequences, for one layer. The numbers may be padded."""

    key_offsets: torch.Tensor
    most_queries: int
    most_keys: int


class ServedCache(_OwnCache):  # type: ignore[misc]
    LAYERS_UPDATE: bool

    def serve(self, layers: dict[int, Layer]) -> None:
        self.served_layers = layers
        self.storages = {index: self._storage(index) for index, layer in layers.items() if layer.reads_pages}
        self.tables: dict[int, Any] = {}

    def _storage(self, index: int) -> Storage:
        raise NotImplementedError

    def index_of(self, module: Any, options: dict[str, Any]) -> int:
        raise NotImplementedError

    def sizes(self, index: int, options: dict[str, Any]) -> Sizes:
        raise NotImplementedError

    def gather(self, index: int, key: Any, value: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        """transformers' own update: from (1, Hk, new tokens, D) to all that they see, as (keys, Hk, D)."""
        raise NotImplementedError


class _CacheOfGroups(ServedCache):
    """As in transformers 5.17, whose attention functions update it."""

    LAYERS_UPDATE = False

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(_UNPATCHED)

    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> Any:
        """If all of a prompt matched, several requests could write its last token to one shared place."""
        return super().search_prefix_match(request_id, prompt_ids[:-1])

    def _storage(self, index: int) -> Storage:
        group, place = self.layer_index_to_group_indices[index]
        keys, values, size = self.key_cache[place], self.value_cache[place], self.block_size
        pages = keys.unflatten(0, (-1, size)), values.unflatten(0, (-1, size))
        return Storage(group, (keys[:, None], values[:, None]), pages, size, self.sentinel_index)

    def index_of(self, module: Any, options: dict[str, Any]) -> int:
        return int(module.layer_idx)

    def sizes(self, index: int, options: dict[str, Any]) -> Sizes:
        kind = "full_attention" if self.served_layers[index].window is None else "sliding_attention"
        offsets, most_keys = (_of_kind(options[name], kind) for name in ("cu_seq_lens_k", "max_seqlen_k"))
        return Sizes(offsets, options["max_seqlen_q"], most_keys)

    def gather(self, index: int, key: Any, value: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        keys, values = super().update(key, value, index, options["read_index"], options["write_index"])
        return keys, values


class _CacheOfAllocators(ServedCache):
    """As in transformers 5.27, whose layers update it before they attend."""

    LAYERS_UPDATE = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, key_states: Any, value_states: Any, layer_idx: int, kwargs: dict[str, Any]) -> Any:
        layer = self.served_layers[layer_idx]
        if not (plan_of(type(layer.module)) or is_under_another_class(type(layer.module))):
            raise RuntimeError(_UNPATCHED)
        kwargs["cache"], kwargs[_LAYER] = self, layer_idx
        if layer.reads_pages:
            return key_states, value_states
        return super().update(key_states, value_states, layer_idx, kwargs)

    def _storage(self, index: int) -> Storage:
        allocator = self.layer_to_allocator[index]
        indices, size = allocator.layer_indices, allocator.tokens_per_page
        # A block has a page of keys and one of values for each layer.
        blocks = allocator.cache_tensor.view(-1, len(indices), 2, size, *allocator.cache_tensor.shape[2:])
        pages = blocks[:, indices.index(index)].unbind(1)
        keys, values = allocator._kv_token_views[index]
        tokens = keys[: len(values), None], values[:, None]
        return Storage(allocator.index, tokens, pages, 2 * size * len(indices), allocator.sentinel_index)

    def index_of(self, module: Any, options: dict[str, Any]) -> int:
        return int(options[_LAYER])

    def sizes(self, index: int, options: dict[str, Any]) -> Sizes:
        kind = self.layer_to_allocator[index].layer_type
        offsets, most_keys = (_of_kind(options[name], kind) for name in ("cu_seq_lens_k", "max_length_k"))
        return Sizes(offsets, options["max_length_q"], most_keys)

    def gather(self, index: int, key: Any, value: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        keys, values = super().update(key, value, index, dict(options))
        return keys[0].transpose(0, 1), values[0].transpose(0, 1)


def _of_kind(given: Any, kind: str) -> Any:
    return given[kind] if isinstance(given, dict) else given


def served_class() -> type[ServedCache] | None:
    """None for a cache of a form that is unknown here."""
    parameters = inspect.signature(_OwnCache.update).parameters
    if "kwargs" in parameters and hasattr(_OwnCache, "_create_allocator"):
        return _CacheOfAllocators
    if "read_index" in parameters and hasattr(_OwnCache, "blocks_needed"):
        return _CacheOfGroups
    return None
