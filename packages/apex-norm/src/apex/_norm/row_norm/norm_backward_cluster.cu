// LayerNorm and RMSNorm backward with a cluster to a row (sm_90). norm_backward.cuh describes it.

#include "norm_backward.cuh"

KERNEL_FOR(BLOCKS_PER_SM) __cluster_dims__(CLUSTER, 1, 1) NORM_BACKWARD(norm_backward_cluster)
