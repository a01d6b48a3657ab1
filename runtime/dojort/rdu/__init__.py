"""Programs for PCU/PMU machines: their format, their values and their time. See docs/rdu.md."""
