"""The schedules of a pipeline. The command line lists them, so this imports nothing that is slow."""

from __future__ import annotations

from typing import NamedTuple


class Schedule(NamedTuple):
    lead: int  # For each later stage, the micro-batches by which a stage's forward pass runs ahead of its backward pass
    defers_weight_gradients: bool = False  # To fill the time in which the pipeline drains

    def lag(self, is_backward: bool, is_deferred: bool, stages_before: int, stages_after: int) -> int:
        """By how many places in its stage's order a section lags behind the forward pass."""
        return self.lead * stages_after * is_backward + stages_before * is_deferred


PLAINEST = "1f1b"
SCHEDULES = {
    PLAINEST: Schedule(lead=1),  # The fewest in flight that keep the pipeline full
    "eager": Schedule(lead=2),  # No stage needs what its neighbour has only just sent.
    "zero-bubble": Schedule(lead=1, defers_weight_gradients=True),  # ZB-H1 of Qi et al., 2023
}
