"""A mapping's decisions as data, and their file format."""
