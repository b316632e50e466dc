"""The kernels of HSTU and softmax attention."""
