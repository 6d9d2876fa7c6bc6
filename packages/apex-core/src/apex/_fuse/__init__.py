"""The engine of `apex.fuse`, and its rules for norms and MLPs."""
