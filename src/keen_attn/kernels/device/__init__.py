"""What every kernel is made of: PTX instructions, fragments, channels and tiles."""
