"""Sparse MLA and gathered products on Hopper."""
