"""Machine descriptions: the validated form of a target file, and the built-in targets."""
