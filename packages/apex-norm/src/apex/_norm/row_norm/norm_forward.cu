// LayerNorm and RMSNorm forward by independent blocks. norm_forward.cuh describes it.

#include "norm_forward.cuh"

KERNEL_FOR(BLOCKS_PER_SM) NORM_FORWARD(norm_forward)
