// The largest of own[i] * other[i], or of own[i] if `other` is null. A NaN among them gives a NaN.
//
// Mapping   One block.

#include "row_reduce.cuh"

constexpr float LEAST = 0x1p-119f;  // Its 128th is a normal number.

KERNEL fp8_common_scale(const float* own, const float* other, float* common, int count) {
  float largest = LEAST;
  _Pragma("unroll 8") for (int i = threadIdx.x; i < count; i += THREADS) {
    const float scale = other ? own[i] * other[i] : own[i];
    largest = fmaxf(largest, scale < 0x1p127f ? scale : infinity());
  }
  largest = RowReducer<THREADS>().max(largest);
  if (threadIdx.x == 0) *common = is_finite(largest) ? largest : quiet_nan();
}
