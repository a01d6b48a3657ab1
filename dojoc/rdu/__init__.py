"""The second mapper: lays ops out in space on PCUs and PMUs, and streams tiles through them. See docs/rdu.md."""
