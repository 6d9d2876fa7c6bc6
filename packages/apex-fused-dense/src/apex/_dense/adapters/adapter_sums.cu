// Adds up what adapter_products.cu has left: each adapter's gradient of b, in G, and its columns of dlow.
//
// Mapping   A thread has four neighbouring results. Those of dlow have many terms, so LANES threads share
//           them, in the first `dlow_blocks` blocks.
// Numerics  fp32, in a fixed order.

#include "row_reduce.cuh"

constexpr int STRIP = 256, LANES = 4, QUADS = RANK / 4;

INLINE Floats<4> total(const float* terms, i64 stride, int first, int end, int step) {
  Floats<4> sums = {};
  _Pragma("unroll 8") for (int i = first; i < end; i += step) sums = Sum()(sums, load<4>(terms + i * stride));
  return sums;
}

KERNEL adapter_sums(const float* by_strip, const float* by_chunk, T* dlow, Array<G*, SLOTS> gradients, Array<int, SLOTS> widths,
                    Array<int, SLOTS> starts, int count, int strips, int rows, int chunks, u32 dlow_blocks, float scale) {
  if (blockIdx.x < dlow_blocks) {
    const i64 quad = (i64(blockIdx.x) * THREADS + threadIdx.x) / LANES, row = quad / (count * QUADS);
    const int slot = quad % (count * QUADS) / QUADS;
    int first = 0, end = 0;
    UNROLL for (int i = 0; i < SLOTS; ++i) {
      if (i == slot && row < rows) first = starts[i], end = first + ceil_div(widths[i], STRIP);
    }
    Floats<4> sums = total(by_strip + row * RANK + quad % QUADS * 4, i64(rows) * RANK, first + threadIdx.x % LANES, end, LANES);
    sums = lane_reduce<LANES>(sums, Sum());
    UNROLL for (int i = 0; i < 4; ++i) sums[i] *= scale;
    if (row < rows && threadIdx.x % LANES == 0) store(dlow + 4 * quad, sums);
    return;
  }
  const i64 at = (i64(blockIdx.x - dlow_blocks) * THREADS + threadIdx.x) * 4;
  G* target = nullptr;
  UNROLL for (int i = 0; i < SLOTS; ++i) {
    const i64 own = at - i64(starts[i]) * STRIP * RANK;
    if (0 <= own && own < i64(widths[i]) * RANK) target = gradients[i] + own;
  }
  if (target) store(target, total(by_chunk + at, i64(strips) * STRIP * RANK, 0, chunks, 1));
}
