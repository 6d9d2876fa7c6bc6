"""Products on factors that are rounded to FP8: the kernels that round, and their steps."""
