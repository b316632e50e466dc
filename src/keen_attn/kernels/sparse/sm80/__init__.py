"""Sparse MLA and gathered products in the warp-level family."""
