// Sorts the pairs of a token and an expert by expert: `places` gets each pair's row, and `ends` the
// row after each expert's last. The index just past the last expert marks a pair of another rank,
// which gets -1. Any other that names no expert is refused.
//
// Traffic   Every block reads all the indices twice, from L2. That spares a second launch.
// Mapping   Block e serves expert e, and each of its warps one stretch of the pairs.
// Numerics  The sort is stable, so the sums over an expert's rows have a fixed order.

#include "refuse.cuh"

constexpr int WARPS = THREADS / WARP, BATCH = 8;

INLINE int warp_sum(int value) {
  UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  }
  return value;
}

KERNEL experts_route(const INDEX* __restrict__ indices, int* __restrict__ places, int* ends, int pairs) {
  __shared__ int earlier[WARPS], own[WARPS];
  const u32 expert = blockIdx.x, experts = gridDim.x;
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, stretch = ceil_div(pairs, THREADS) * WARP;
  const int first = warp * stretch, last = smaller(first + stretch, pairs);
  const auto read = [&](int start, u32 (&chosen)[BATCH]) {
    UNROLL for (int k = 0; k < BATCH; ++k) {
      const int pair = start + k * WARP + lane;
      chosen[k] = pair < last ? smaller(u64(indices[pair]), u64(experts)) : experts + 1;
    }
  };

  u32 chosen[BATCH];
  int below = 0, equal = 0;
  for (int start = first; start < last; start += BATCH * WARP) {
    read(start, chosen);
    UNROLL for (int k = 0; k < BATCH; ++k) below += chosen[k] < expert, equal += chosen[k] == expert;
  }
  below = warp_sum(below), equal = warp_sum(equal);
  if (lane == 0) earlier[warp] = below, own[warp] = equal;
  __syncthreads();
  int row = warp_sum(lane < WARPS ? earlier[lane] + (lane < warp ? own[lane] : 0) : 0);
  if (threadIdx.x == THREADS - 1) ends[expert] = row + equal;

  for (int start = first; start < last; start += BATCH * WARP) {
    read(start, chosen);
    UNROLL for (int k = 0; k < BATCH; ++k) {
      const int pair = start + k * WARP + lane;
      const u32 takers = __ballot_sync(ALL_LANES, chosen[k] == expert);
      if (chosen[k] == expert) places[pair] = row + __popc(takers & ((1u << lane) - 1));
      if (chosen[k] == experts && expert == 0) places[pair] = -1;
      row += __popc(takers);
    }
  }

  // The blocks share the check.
  for (i64 pair = i64(expert) * THREADS + threadIdx.x; pair < pairs; pair += i64(experts) * THREADS) {
    in_range("expert_indices", indices[pair], 0, experts);
  }
}
