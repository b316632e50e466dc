"""The kernels of the DSA indexer: an exact top-k that never stores the scores."""
