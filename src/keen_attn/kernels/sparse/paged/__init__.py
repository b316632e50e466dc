"""Sparse MLA over the FP8 caches: what both families need to turn slots into tiles of keys."""
