// The outputs, and the final states if `final` is given.

constexpr bool BACKWARD = false;
#include "scan.cuh"

KERNEL_FOR(1) delta_outputs(const Keys* keys, const Mixing* mixing, const T* v, const float* initial, const int* bounds, T* o, float* final,
                            Strides v_strides, int sequences, int tokens, int heads, float scale, int cols) {
  const int parts = VALUE_WIDTH / cols, item = blockIdx.x / parts;
  const Scan scan{{bounds, sequences, tokens}, heads, item / heads, item % heads, int(blockIdx.x % parts) * cols, cols, false};
  if (threadIdx.x < WORKERS * WARP) scan.work(initial, final, nullptr, scale);
  else scan.copy(keys, mixing, scan.span.first(v, v_strides, scan.head), v_strides[1], o);
}
