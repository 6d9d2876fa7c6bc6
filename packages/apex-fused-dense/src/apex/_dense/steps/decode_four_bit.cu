// weight[i] = table[code i] * scale[i >> shift], for the format of four_bit.py.
//
// Traffic   One read of the codes and scales, one write of the weight.
// Mapping   A thread has BATCH words of eight codes in flight. The table's 16 values lie in 16 banks,
//           so no look-up conflicts.
// Numerics  Each fp32 step is rounded, and the result is rounded to D and then to T.
// Requires  `codes` and `weight` on 16-byte boundaries, and blocks of at least eight elements.

#include "../include/four_bit.cuh"

KERNEL decode_four_bit(const u8* codes, const float* table, const S* stored_scales, const float* nested_table,
                       const float* nested_scales, const float* offset, T* weight, i64 size, int shift,
                       int nested_shift) {
  __shared__ float values[16];
  const Scales scales = {stored_scales, nested_table, nested_scales, offset, shift, nested_shift};
  const i64 first = (i64(blockIdx.x) * BATCH * THREADS + threadIdx.x) * 8;
  const float own_value = table[threadIdx.x % 16];
  u32 words[BATCH] = {};
  float factors[BATCH] = {};
  // Past the end, a thread reads the last whole word again. Without a branch, all loads start at once.
  if (size >= 8) {
    UNROLL for (int k = 0; k < BATCH; ++k) {
      const i64 at = smaller<i64>(first + k * THREADS * 8, (size & -8) - 8);
      words[k] = *reinterpret_cast<const u32*>(codes + (at >> 1));
      factors[k] = scales.of(at);
    }
  }
  if (threadIdx.x < 16) values[threadIdx.x] = own_value;
  __syncthreads();
  UNROLL for (int k = 0; k < BATCH; ++k) {
    Floats<8> results;
    UNROLL for (int i = 0; i < 8; ++i) results[i] = decode(values, words[k] >> 4 * (i ^ 1), factors[k]);
    const i64 at = first + k * THREADS * 8;
    if (at + 8 <= size) store(weight + at, results);
  }
  if (blockIdx.x == 0 && threadIdx.x < size % 8) {
    const i64 at = size - 1 - threadIdx.x;
    weight[at] = from_float<T>(decode(values, codes[at / 2] >> (at % 2 ? 0 : 4), scales.of(at)));
  }
}
