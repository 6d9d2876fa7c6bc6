// dz = da * slope, and in the same pass one row of partial column sums of dz for each group.
//
// `saved` is the output a for ReLU and sigmoid. For the others it is z,
// and they also write a again if asked. NONE only sums. `dz` may be `da`; `a` and `partials` may be null.
//
// Traffic   One read of da and of saved, one write of dz.
// Numerics  fp32, rounded once at the store. The summation order is fixed.
// Requires  Contiguous matrices; every pointer and `cols` aligned to VEC elements.

#include "../include/activation.cuh"
#include "../include/tile.cuh"

// Adds the sums of the threads that share a column, and writes the block's strip of `partial`.
INLINE void write_sums(const Floats<VEC>& sums, float* partial, i64 cols, const Tile& tile, int shift) {
  __shared__ __align__(16) float table[THREADS * VEC];
  store(table + threadIdx.x * VEC, sums);
  __syncthreads();
  const int width = VEC << shift;
  const i64 start = tile.column & -i64(width);
  for (int column = threadIdx.x; column < width && start + column < cols; column += THREADS) {
    float sum = 0.0f;
    for (int row = 0; row < tile.down; ++row) sum += table[row * width + column];
    partial[start + column] = sum;
  }
}

KERNEL activation_backward(const T* da, const T* saved, T* dz, T* a, float* partials,
                           i64 rows, i64 cols, u32 strips, u32 groups, int shift) {
  constexpr bool FROM_INPUT = KIND > SIGMOID;
  const Tile tile(rows, strips, groups, shift);
  Floats<VEC> sums = {};
  if (tile.column < cols) {
    for (i64 start = tile.first; start < rows; start += tile.step) {
      Packed<T, VEC> grads[BATCH] = {}, inputs[BATCH] = {};
      UNROLL for (int k = 0; k < BATCH; ++k) {
        if (!tile.has(start, k)) continue;
        const i64 at = tile.row(start, k) * cols + tile.column;
        grads[k] = load_packed<VEC>(da + at);
        if constexpr (KIND != NONE) inputs[k] = load_packed<VEC>(saved + at);
      }
      UNROLL for (int k = 0; k < BATCH; ++k) {
        if (KIND != NONE && !tile.has(start, k)) continue;
        Floats<VEC> results = unpack(grads[k]), values = {};
        UNROLL for (int i = 0; i < VEC; ++i) {
          const float input = inputs[k][i];
          if constexpr (KIND == RELU) results[i] = input <= 0.0f ? 0.0f : results[i];
          if constexpr (KIND == SIGMOID) results[i] *= input * (1.0f - input);
          if constexpr (FROM_INPUT) {
            const Point point = curve<KIND>(input);
            results[i] *= point.slope;
            values[i] = point.value;
          }
          sums[i] += results[i];
        }
        const i64 at = tile.row(start, k) * cols + tile.column;
        if constexpr (KIND != NONE) store(dz + at, results);
        if (FROM_INPUT && a) store(a + at, values);
      }
    }
  }
  if (partials) write_sums(sums, partials + tile.group * cols, cols, tile, shift);
}
