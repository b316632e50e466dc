"""Tests that hold for every backend. `cpu/` and `gpu/` each import them and supply the `site` fixture."""
