"""What kernels need around them: compiling, caching, devices, streams and overlap checks."""
