"""transformers' continuous batching, on `append_kv` and `paged_attention`.

A rehearsal shows whether every layer can be served. If so, the manager makes no masks, and its cache leaves
reading and writing to the layers' attention. If not, the manager is transformers' own, unchanged.
"""
