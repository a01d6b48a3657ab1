"""The program format: what each core does, with real addresses and explicit transfers."""
