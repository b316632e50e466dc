"""How Hopper finds the indexer's scores."""
