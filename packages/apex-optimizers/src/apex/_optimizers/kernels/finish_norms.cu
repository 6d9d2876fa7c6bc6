// Merges the tiles' partial norms into NORMS norms a tensor. Raises the flag for a non-finite one.
//
// Traffic   One read of the partials, which are a few bytes a tile.
// Mapping   One block a tensor.
// Numerics  fp32. The order of each sum is fixed.
// Requires  Tensor t owns partials bounds[t] up to bounds[t + 1]. `norms` is [NORMS, tensors].

#include "merge.cuh"

constexpr int IN_FLIGHT = 8;

KERNEL finish_norms(Array<int, CAPACITY + 1> bounds, Array<int, CAPACITY> indices,
                    const float* partials, float* norms, int* flag, int tensors) {
  const i64 end = bounds[blockIdx.x + 1];
  Floats<NORMS> merged = {};
  for (i64 at = bounds[blockIdx.x] + threadIdx.x; at < end; at += IN_FLIGHT * THREADS) {
    Floats<NORMS> parts[IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      if (at + i * THREADS < end) parts[i] = load<NORMS>(partials + (at + i * THREADS) * NORMS);
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) merged = Merge()(merged, parts[i]);
  }
  merged = RowReducer<THREADS>().reduce(merged, Merge());
  if (threadIdx.x != 0) return;
  UNROLL for (int i = 0; i < NORMS; ++i) {
    norms[i64(i) * tensors + indices[blockIdx.x]] = MAX_NORM ? merged[i] : sqrtf(merged[i]);
    if (flag && !is_finite(merged[i])) *flag = 1;
  }
}
