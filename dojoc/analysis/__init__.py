"""Facts about a graph that any mapper may use."""
