"""The kernels of the indexer's warm-up loss."""
