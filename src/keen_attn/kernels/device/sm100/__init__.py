"""Datacenter Blackwell's tensor memory and products."""
