"""Checked mode for PCUs and PMUs: every node of every rank is a process, which fires when it can."""
