"""Which tiles and sweeps each GPU family takes for a call."""
