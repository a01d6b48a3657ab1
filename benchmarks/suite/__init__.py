"""The benchmark suite. benchmarks/results/suite.md has its method and its results."""
