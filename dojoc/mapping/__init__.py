"""Drives partitioning, planning and emission, and keeps whichever program is fastest."""
