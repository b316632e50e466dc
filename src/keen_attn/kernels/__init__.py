"""GPU kernels. Only `launch/` and `specs/` load without CuTe DSL."""
