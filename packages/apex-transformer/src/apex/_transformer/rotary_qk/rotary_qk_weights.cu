// Adds up partials[channels][blocks] into the gradients of the two norms' weights, in a fixed order.
//
// Mapping   A block takes one channel: its first warp the queries' columns, its second the keys'.

#include "row_reduce.cuh"

KERNEL rotary_qk_weights(const float* partials, WEIGHT* dq_weight, WEIGHT* dk_weight, u32 q_blocks, u32 blocks) {
  const bool is_q = threadIdx.x < WARP;
  const u32 lane = threadIdx.x % WARP;
  Floats<1> sum{};
  for (u32 at = (is_q ? 0 : q_blocks) + lane; at < (is_q ? q_blocks : blocks); at += WARP) {
    sum[0] += partials[i64(blockIdx.x) * blocks + at];
  }
  sum = lane_reduce<WARP>(sum, Sum());
  WEIGHT* target = is_q ? dq_weight : dk_weight;
  if (lane == 0 && target) store(target + blockIdx.x, sum);
}
