"""GPU kernels. Only `hstu`, `specs`, `staging` and each family's `tuning` load without CuTe DSL."""
