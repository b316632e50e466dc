"""The tiles of the warm-up loss. They follow from the budgets, and no others have been tried."""

from keen_attn.kernels.specs.warmup import TILE, WHOLE_WALK, Job, WalkTiling
from keen_attn.kernels.specs.wide import INDEX_DIM, PANEL, FamilyName

_HOPPER_PANELS = 14  # of 16 KiB


def tiling(job: Job, width: int, family: FamilyName) -> WalkTiling:
    if job in ("dq", "dk"):
        return WalkTiling(64, INDEX_DIM, stages=4, turns=family == "sm90")
    if family == "sm80":  # in 99 KiB no wide rows can stay, so each step loads its own
        return WalkTiling(TILE, PANEL, stages=3, row_stages=3)
    # Sums over heads change their rows too. Two tiles of sums fill the registers, and save a quarter of the
    # loads, which would otherwise be 64 bytes for each clock and SM.
    panels = width // PANEL
    if job == "scores":
        return WalkTiling(TILE, PANEL, 2 * panels, row_stages=8, reuse=2, keeps_columns=True, turns=True)
    reuse, row_stages = (WHOLE_WALK, panels) if job == "norms" else (2, max(panels, min(2 * panels, 6)))
    stages = _HOPPER_PANELS - row_stages
    return WalkTiling(TILE, PANEL, stages, row_stages, reuse, turns=stages >= 2 * panels)
