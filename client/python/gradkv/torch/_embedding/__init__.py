"""Lookup tables that stay in the store."""

import sys

from gradkv.torch._embedding import placeholder, table
from gradkv.torch._embedding.module import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag"]

# Saved pickles of the module name its classes by these paths.
sys.modules.update({"gradkv.torch._stand_in": placeholder, "gradkv.torch._table": table})
