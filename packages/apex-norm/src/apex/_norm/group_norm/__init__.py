"""GroupNorm, with kernels for channels-last tensors."""
