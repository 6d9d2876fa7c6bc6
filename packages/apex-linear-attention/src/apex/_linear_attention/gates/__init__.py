"""The decay and the strength of each update."""
