"""The kernels of sparse MLA."""
