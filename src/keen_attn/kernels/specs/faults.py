"""The kinds of bad metadata, as kernels report them to the host."""

import enum


class Fault(enum.IntEnum):
    QUERY_OFFSETS = 1
    KEY_OFFSETS = 2
    PAGE_OFFSETS = 3
    COUNTS = 4
    TOO_FEW_PAGES = 5
    PAGE_IDS = 6
    BIAS_SIZE = 7
