"""Paged caches for the tests: shuffled pages, NaN in every unused slot, and garbage in every unused entry."""

from itertools import accumulate

import torch

from helpers.arrays import randn
from helpers.checks import check_attention


def sequences(lengths, kv_heads, size, value_size=None, stored=None, **where):
    return [
        [randn(length, kv_heads, s, **where).to(stored or where["dtype"]) for length in lengths]
        for s in (size, value_size or size)
    ]


def check_paged(q, *cache, **options):
    return check_attention(q, *cache, name="paged_attention", **options)


def offsets_of(counts, device):
    return torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)


def heads_first(cache):
    return cache.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


def separate(k_cache, v_cache):
    return k_cache, v_cache


def both_heads_first(k_cache, v_cache):
    return heads_first(k_cache), heads_first(v_cache)


def interleaved(k_cache, v_cache):
    if k_cache.shape != v_cache.shape:
        return heads_first(k_cache), v_cache
    return torch.stack([k_cache, v_cache], 1).unbind(1)


CACHE_LAYOUTS = [separate, both_heads_first, interleaved]


def paged(keys, values, page_size, shared_pages=0):
    """From each sequence's (length, heads, size) arrays to (k_cache, v_cache, page_table, kv_lens).

    Every sequence takes the first one's first `shared_pages`, so those keys must agree.
    """
    lengths, device = [len(sequence) for sequence in keys], keys[0].device
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.randperm(sum(counts) + 2)
    table = torch.randint(2**20, 2**30, (len(keys), max(counts) + 2)) * (
        torch.arange(max(counts) + 2) % 2 * 2 - 1
    )
    for row, own in zip(table, pages[:-2].split(counts), strict=True):
        row[: len(own)] = own
    caches = []
    for sequences in (keys, values):
        cache = torch.full((len(pages), page_size, *sequences[0].shape[1:]), torch.nan, device=device)
        for row, sequence in zip(table, sequences, strict=True):
            positions = torch.arange(len(sequence))
            cache[row[positions // page_size], positions % page_size] = sequence.float()
        caches.append(cache.to(sequences[0].dtype))
    table[:, :shared_pages] = table[0, :shared_pages].clone()
    return *caches, table.to(device, torch.int32), torch.tensor(lengths, dtype=torch.int32, device=device)
