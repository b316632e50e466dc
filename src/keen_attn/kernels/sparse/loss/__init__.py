"""The kernels of the indexer's loss."""
