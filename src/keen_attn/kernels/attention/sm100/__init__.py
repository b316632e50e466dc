"""Datacenter Blackwell's sweeps: `tcgen05` products and tensor memory, behind Hopper's loaders."""
