"""Times a program from its instructions alone. No values are needed."""
