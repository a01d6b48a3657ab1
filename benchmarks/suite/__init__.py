"""The benchmark suite. docs/benchmarks.md has its method and its results."""
