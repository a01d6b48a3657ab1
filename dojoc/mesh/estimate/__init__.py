"""A whole plan's time by the planner's closed forms, along its critical path. It needs no program."""
