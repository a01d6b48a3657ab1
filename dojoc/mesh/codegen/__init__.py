"""From a graph and a plan to per-core programs."""
