"""GPU kernels. The modules at this level, and each family's `tuning`, load without CuTe DSL."""
