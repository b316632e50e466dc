"""The host's side of each operator: choose a spec, stage the tensors, allocate scratch, and call."""
