// out = sums * row_scales * column_scales + bias + onto, after a product that could not apply scales.
//
// `bias` and `onto` may be null, and `onto` may be `out`.
//
// Traffic   One read of the sums and of `onto`, one write of `out`.
// Requires  Contiguous matrices, and `cols` a multiple of VEC.

#include "../include/tile.cuh"

KERNEL fp8_apply_scales(const S* sums, const float* row_scales, const float* column_scales, const T* bias,
                        const T* onto, T* out, i64 rows, i64 cols, u32 strips, u32 groups, int shift) {
  const Tile tile(rows, strips, groups, shift);
  if (tile.column >= cols) return;
  Packed<S, VEC> given[BATCH] = {};
  Packed<T, VEC> added[BATCH] = {}, biases = {};
  float scales[BATCH] = {};
  UNROLL for (int k = 0; k < BATCH; ++k) {
    if (!tile.has(tile.first, k)) continue;
    const i64 row = tile.row(tile.first, k);
    given[k] = load_packed<VEC>(sums + row * cols + tile.column), scales[k] = row_scales[row];
    if (onto) added[k] = load_packed<VEC>(onto + row * cols + tile.column);
  }
  if (bias) biases = load_packed<VEC>(bias + tile.column);
  const Floats<VEC> across = load<VEC>(column_scales + tile.column);
  UNROLL for (int k = 0; k < BATCH; ++k) {
    Floats<VEC> values;
    UNROLL for (int i = 0; i < VEC; ++i) values[i] = given[k][i] * scales[k] * across[i] + biases[i] + added[k][i];
    if (tile.has(tile.first, k)) store(out + tile.row(tile.first, k) * cols + tile.column, values);
  }
}
