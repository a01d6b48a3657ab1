"""GenZ beside dojoc, on the measurements of generation on GPUs."""
