"""The kernels' variants. Needs no PyTorch."""

CHUNK = 64
