"""Times a recorded Tenstorrent network trace on the network model that times programs. See docs/replay.md."""
