"""The description of a program for a mesh of cores."""
