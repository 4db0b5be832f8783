"""The token store: immutable shards, memory-mapped, under a versioned manifest."""

from varlen.data.store.reader import Store

__all__ = ["Store"]
