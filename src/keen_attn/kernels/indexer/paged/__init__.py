"""The indexer over a paged FP8 cache, which every GPU shares."""
