"""Cuts one graph into replicas, pipeline stages and microbatches, and chooses what to recompute."""
