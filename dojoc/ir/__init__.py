"""The dataflow IR: graphs, how they are built, checked, printed and interpreted."""
