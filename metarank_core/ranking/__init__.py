"""Score and rank the candidates on one dataset, for every job that needs that."""
