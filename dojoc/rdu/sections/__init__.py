"""Cuts the ops into sections, each of which has the chip to itself in turn."""
