#include "row_reduce.cuh"

// The largest of own[i] * other[i], or of own[i] if `other` is null. A NaN among them gives a NaN.
// All threads of the block take part.
INLINE float common_scale(const float* own, const float* other, int count) {
  float largest = 0x1p-119f;  // Its 128th is a normal number.
  _Pragma("unroll 8") for (int i = threadIdx.x; i < count; i += THREADS) {
    const float scale = other ? own[i] * other[i] : own[i];
    largest = fmaxf(largest, scale < 0x1p127f ? scale : infinity());
  }
  largest = RowReducer<THREADS>().max(largest);
  return is_finite(largest) ? largest : quiet_nan();
}
