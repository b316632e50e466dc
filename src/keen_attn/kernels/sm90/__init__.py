"""Hopper kernels: warp-specialised, with TMA and wgmma."""
