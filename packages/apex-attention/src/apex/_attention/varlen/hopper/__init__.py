"""Our own attention kernels, for compute capability 9.0."""
