"""How the warp-level family finds the indexer's scores."""
