"""The decisions that map a graph onto a machine."""
