"""The compiled functions of HSTU and softmax attention. A *family* launches their sweeps."""
