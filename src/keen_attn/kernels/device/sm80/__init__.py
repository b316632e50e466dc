"""Tiles and products with Ampere's instructions."""
