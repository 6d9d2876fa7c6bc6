// LayerNorm and RMSNorm forward with a cluster to a row (sm_90). norm_forward.cuh describes it.

#include "norm_forward.cuh"

KERNEL_FOR(BLOCKS_PER_SM) __cluster_dims__(CLUSTER, 1, 1) NORM_FORWARD(norm_forward_cluster)
