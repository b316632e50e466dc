"""Which tiles a call needs, and in which order blocks take them."""
