"""Population structure: LD pruning, principal components and ancestry normalization of scores."""
