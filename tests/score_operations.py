"""Each operation that the kernels have, as a function of a score `s`, a table's element `t` and integers.

`t` is an odd multiple of 1/16, `i` has either sign and `j` is positive. No function jumps as `s` changes, so
the rounding of a score cannot show.
"""

import torch

FAMILIES = {
    "arithmetic": {
        "add": lambda s, t, i, j: s + t,
        "sub": lambda s, t, i, j: t - s / 2,
        "mul": lambda s, t, i, j: s * t,
        "div": lambda s, t, i, j: (s + t) / (2 + s * s + t * t),
        "neg": lambda s, t, i, j: -(s * 0.25),
        "abs": lambda s, t, i, j: s * s.abs() / 4 + t.abs(),
        "sign": lambda s, t, i, j: s * t.sign(),
        "pow": lambda s, t, i, j: (1 + s * s) ** (t / 8),
        "detach": lambda s, t, i, j: (s.detach() * t + s * t.detach()) / 4,
    },
    "bounds": {
        "minimum": lambda s, t, i, j: s * torch.minimum(t, i / 64),
        "maximum": lambda s, t, i, j: s * torch.maximum(t, i / 64),
        "clamp_min": lambda s, t, i, j: s.clamp(min=0) ** 2 + t.clamp(min=-0.45),
        "clamp_max": lambda s, t, i, j: s.clamp(max=0) ** 2 + t.clamp(max=0.45),
        "relu": lambda s, t, i, j: s.relu() ** 2 + t.relu(),
        "where": lambda s, t, i, j: torch.where(i < j, s, t),
        "lt": lambda s, t, i, j: (t < 0.0625) * s,
        "le": lambda s, t, i, j: (t <= 0.0625) * s,
        "gt": lambda s, t, i, j: i % 4 > j % 3,
        "ge": lambda s, t, i, j: i % 3 >= j % 4,
        "eq": lambda s, t, i, j: i % 2 == j % 3,
        "ne": lambda s, t, i, j: i % 3 != j % 2,
    },
    "functions": {
        "tanh": lambda s, t, i, j: (s + t).tanh(),
        "exp": lambda s, t, i, j: ((s + t) / 4).exp(),
        "exp2": lambda s, t, i, j: ((s - t) / 4).exp2(),
        "log": lambda s, t, i, j: (1 + (s + t) ** 2).log(),
        "log2": lambda s, t, i, j: (2 + s * s + t * t).log2(),
        "sigmoid": lambda s, t, i, j: (s * t).sigmoid(),
        "sqrt": lambda s, t, i, j: (1 + s * s + t * t).sqrt(),
        "rsqrt": lambda s, t, i, j: (1 + (s - t) ** 2).rsqrt(),
    },
    "rounding": {
        "floor": lambda s, t, i, j: (t * 3).floor() * s / 4,
        "ceil": lambda s, t, i, j: (t * 2).ceil(),
        "trunc": lambda s, t, i, j: (t * 5).trunc() / 2,
        "round": lambda s, t, i, j: (t * 8).round() / 4,
        "cast": lambda s, t, i, j: (t * 3).long() + (i * j).to(torch.bfloat16).float() % 3,
        "floor_divide": lambda s, t, i, j: torch.div(t, 0.5, rounding_mode="floor"),
        "trunc_divide": lambda s, t, i, j: torch.div(t, -0.5, rounding_mode="trunc"),
        "remainder": lambda s, t, i, j: t % -0.75,
        "fmod": lambda s, t, i, j: t.fmod(0.75),
        "remainder of a timestamp": lambda s, t, i, j: (i * 2.0**25) % 7.0 + (j * 2.0**60).fmod(-3.0),
    },
    "integers": {
        "floor_divide": lambda s, t, i, j: i // (j % 9 + 5),
        "trunc_divide": lambda s, t, i, j: torch.div(i.long(), -5 - j % 7, rounding_mode="trunc"),
        "remainder": lambda s, t, i, j: (i * j) % -7,
        "fmod": lambda s, t, i, j: (i * j).fmod(7),
        "pow": lambda s, t, i, j: ((i + j) % 5 - 2) ** 3,
        "abs": lambda s, t, i, j: (i - j).abs() % 5 * (-i).sign(),
        "minimum": lambda s, t, i, j: torch.minimum(i % 5, j % 7) - torch.maximum(i % 3, j % 4).relu(),
        "bitwise_and": lambda s, t, i, j: (i & j & 7) + ((i > 0) & (j > 9)),
        "bitwise_or": lambda s, t, i, j: (i | j) % 9 + ((i > 0) | (j > 99)),
        "bitwise_xor": lambda s, t, i, j: (i ^ j) % 5 + ((i > 0) ^ (j > 99)),
        "bitwise_not": lambda s, t, i, j: ~(i + j) % 3 + ~(j > i + 80),
        "bitwise_left_shift": lambda s, t, i, j: (i << j % 5) % 11,
        "bitwise_right_shift": lambda s, t, i, j: i >> (j % 3 + 3),
    },
}
