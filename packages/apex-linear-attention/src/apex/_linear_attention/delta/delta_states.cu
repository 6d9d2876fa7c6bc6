// Every chunk's `Strip`s. The states and their gradients do not depend on each other, so half of
// the blocks run forward while the others run backward, and forward need not keep anything.

constexpr bool BACKWARD = true;
#include "scan.cuh"

KERNEL_FOR(1) delta_states(const Keys* keys, const Mixing* mixing, const T* v, const T* d_o, const float* initial, const float* d_final,
                           const int* bounds, Strip* strips, float* d_initial, Strides v_strides, Strides d_o_strides, int sequences,
                           int tokens, int heads, float scale, int cols) {
  const int parts = VALUE_WIDTH / cols, item = blockIdx.x / parts, sequence = item / heads / 2;
  const bool reversed = item / heads % 2 == 0;
  const Scan scan{{bounds, sequences, tokens}, heads, sequence, item % heads, int(blockIdx.x % parts) * cols, cols, reversed};
  if (threadIdx.x < WORKERS * WARP) {
    scan.work(reversed ? d_final : initial, reversed ? d_initial : nullptr, strips, scale);
  } else {
    const T* values = reversed ? scan.span.first(d_o, d_o_strides, scan.head) : scan.span.first(v, v_strides, scan.head);
    scan.copy(keys, mixing, values, reversed ? d_o_strides[1] : v_strides[1], nullptr);
  }
}
