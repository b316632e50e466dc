"""The warm-up loss's products in the warp-level family."""
