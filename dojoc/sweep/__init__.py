"""Times one model at many points of a design space. docs/sweeps.md describes it."""
