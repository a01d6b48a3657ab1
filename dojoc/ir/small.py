"""Which constants are small enough for their values to shape a program."""

# The most elements that the compiler reads, or computes, to learn a value.
SMALL_ELEMENTS = 16384


def is_looked_at(elements: int, is_trainable: bool) -> bool:
    """A model must compile to the same ops with any weights, or none, so of those only a scalar is looked at."""
    return elements <= (1 if is_trainable else SMALL_ELEMENTS)
