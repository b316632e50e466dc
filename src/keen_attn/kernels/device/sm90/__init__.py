"""Tiles and products with Hopper's TMA and wgmma."""
