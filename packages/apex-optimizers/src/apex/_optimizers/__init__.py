"""The multi-tensor engine, and the optimizers and `amp_C` functions that are built on it."""
