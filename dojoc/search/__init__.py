"""The choice problem, the solvers, and the loop that proposes, solves and measures."""
