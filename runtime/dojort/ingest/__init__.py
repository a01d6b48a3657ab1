"""The host feed: TTPoE from Mojo cards into interface processors. docs/ingest.md describes the model."""

from dojort.ingest.feed import Ingest, hosts_needed, simulate

__all__ = ["Ingest", "hosts_needed", "simulate"]
