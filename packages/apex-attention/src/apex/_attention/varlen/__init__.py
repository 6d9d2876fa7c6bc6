"""Attention over sequences that lie end to end: on fused kernels, or in plain PyTorch."""
