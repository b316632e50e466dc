"""The warm-up loss's products on Hopper."""
