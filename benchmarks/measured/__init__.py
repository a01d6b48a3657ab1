"""Scores modelled times on public measurements. `python -m benchmarks.measured` runs it."""
