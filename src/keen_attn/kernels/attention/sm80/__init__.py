"""The warp-level family's sweeps: `cp.async` loads and `mma.sync` products."""
