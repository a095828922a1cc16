"""One layer's attention in one step of a batch. Lengths and indices stay on the device."""

from typing import Any, NamedTuple

import torch

import surekern
from surekern._transformers.families.attention.trial import MODULE_SINKS, score_of
from surekern._transformers.families.batching.caches import ServedCache, Sizes, Storage


class _Tables(NamedTuple):
    """Each is a page table and its lengths."""

    to_write: tuple[torch.Tensor, torch.Tensor]
    to_read: tuple[torch.Tensor, torch.Tensor]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(cache: ServedCache, module: Any, query: Any, key: Any, value: Any, options: dict[str, Any]) -> Any:
    """From (1, heads, tokens, size) to (1, tokens, heads, size). It also caches the keys and values."""
    index = cache.index_of(module, options)
    layer, sizes, offsets = cache.served_layers[index], cache.sizes(index, options), options["cu_seq_lens_q"]
    if index == next(iter(cache.served_layers)):
        cache.tables.clear()  # each pass makes its own, so that a captured graph does too
    terms = {name: module.sinks if name == MODULE_SINKS else options.get(name) for name in layer.terms}
    score = score_of(terms)
    packed = {"max_seqlen_q": sizes.most_queries, "causal": True, **score}
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))

    storage = cache.storages.get(index)  # without one, the layer has gathered its keys
    if storage is None or (layer.window and not _suits_a_ring(layer.window, storage, sizes, options)):
        if storage is not None:
            k, v = cache.gather(index, key, value, options)
        window = None if layer.window is None else (layer.window - 1, 0)
        return surekern.varlen_attention(q, k, v, offsets, sizes.key_offsets, window=window, **packed)[None]

    if storage.group not in cache.tables:
        make = _tables_of_rings if layer.window else _tables_of_pages
        cache.tables[storage.group] = make(storage, sizes, options)
    to_write, to_read = cache.tables[storage.group]
    # The quickest kernels take no offsets.
    is_decoding = sizes.most_queries == 1 and len(offsets) - 1 == len(q)
    if is_decoding or layer.window:
        surekern.append_kv(k[:, None], v[:, None], *storage.pages, *to_write)
    else:
        surekern.append_kv(k, v, *storage.pages, *to_write, cu_seqlens=offsets)
    keys, values = storage.tokens if layer.window else storage.pages
    if is_decoding:
        return surekern.paged_attention(q[:, None], keys, values, *to_read, **score).transpose(0, 1)
    return surekern.paged_attention(q, keys, values, *to_read, cu_seqlens_q=offsets, **packed)[None]


def _suits_a_ring(window: int, storage: Storage, sizes: Sizes, options: dict[str, Any]) -> bool:
    """A chunk that goes past the window would overwrite keys that its first token still sees.

    And if no sequence has a past, there is nothing to gather, and the new keys are quicker to read.
    """
    return sizes.most_keys <= window and len(options["read_index"][storage.group]) > 0


def _tables_of_pages(storage: Storage, sizes: Sizes, options: dict[str, Any]) -> _Tables:
    size, blocks = storage.pages[0].shape[1], options.get("block_table")
    if blocks is None:
        table = _indices(storage, sizes, options, every=size) // storage.span
    else:
        table = blocks[storage.group] // (storage.span // size)
    both = table, sizes.key_offsets.diff()
    return _Tables(both, both)


def _tables_of_rings(storage: Storage, sizes: Sizes, options: dict[str, Any]) -> _Tables:
    """A ring may begin anywhere, so each token is written by itself, and read as a page of its own."""
    new, ends = options["write_index"][storage.group], options["cu_seq_lens_q"][1:]
    is_real = torch.arange(len(new), device=new.device) < ends[-1]
    to_write = (new // storage.span)[:, None], torch.where(is_real, new % storage.span + 1, 0)

    seen, lens = _indices(storage, sizes, options, every=1), sizes.key_offsets.diff()
    tokens = (ends - lens)[:, None] + torch.arange(seen.shape[1], device=new.device)
    table = torch.where(seen == storage.sentinel, new[tokens.clamp(0, len(new) - 1)], seen)
    return _Tables(to_write, (table, lens))


def _indices(storage: Storage, sizes: Sizes, options: dict[str, Any], every: int) -> Any:
    """For each sequence, those of its keys 0, `every`, and so on. Past its end they mean nothing."""
    indices = options["read_index"][storage.group]
    if not len(indices):  # no sequence has a past
        indices = options["write_index"][storage.group]
    places = torch.arange(0, min(sizes.most_keys, len(indices)), every, device=indices.device)
    return indices[(sizes.key_offsets[:-1, None] + places).clamp(max=len(indices) - 1)]
