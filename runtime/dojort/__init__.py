"""The dojoc runtime: machines, programs and their executor."""
