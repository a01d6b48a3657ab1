"""A slow, separate interpreter of each core's own listing: the oracle for values and time. See docs/checked.md."""

from dojort.checked.run import Checked, run_checked

__all__ = ["Checked", "run_checked"]
