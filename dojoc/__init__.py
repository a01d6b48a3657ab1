"""A compiler for spatial dataflow machines."""
