"""The specs of HSTU and softmax attention, from the arguments of their launchers' `variant_of`."""

from keen_attn.kernels.launch import hstu, softmax
from keen_attn.kernels.launch.attention import make_spec

HEAD_SIZES = (32, 64, 128, 256)


def hstu_spec(*facts, arch="sm_90a", **more):
    return make_spec(hstu.variant_of(*facts, **more), arch)


def softmax_spec(*facts, arch="sm_90a", **more):
    return make_spec(softmax.variant_of(*facts, **more), arch)
