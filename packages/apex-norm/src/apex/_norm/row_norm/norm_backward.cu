// LayerNorm and RMSNorm backward by independent blocks. norm_backward.cuh describes it.

#include "norm_backward.cuh"

KERNEL_FOR(BLOCKS_PER_SM) NORM_BACKWARD(norm_backward)
