"""Hopper's sweeps: TMA loads and wgmma products."""
