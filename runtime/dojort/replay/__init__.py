"""Times a recorded Tenstorrent network trace. See docs/replay.md."""
