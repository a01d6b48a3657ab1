"""Computes a program's values, with one NumPy call per instruction for all cores."""
