"""Chooses how each op of a stage is cut among the cores, and where each tensor lies."""
