"""The small kernels before and after a sweep."""
