"""Holds the modelled times of a user's cases to a stored baseline."""
