"""Weightings, masks, planning and pipelines, which know no GPU family."""
