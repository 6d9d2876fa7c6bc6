// a = activation(z). `a` may be `z`.
//
// Traffic   One read of z and one write of a.
// Numerics  fp32, rounded once at the store.
// Requires  Contiguous matrices; every pointer and `cols` aligned to VEC elements.

#include "../include/activation.cuh"
#include "../include/tile.cuh"

INLINE float activate(float z) {
  return KIND == SIGMOID ? fast_sigmoid(z) : curve<KIND>(z).value;
}

KERNEL activation_forward(const T* z, T* a, i64 rows, i64 cols, u32 strips, u32 groups, int shift) {
  const Tile tile(rows, strips, groups, shift);
  if (tile.column >= cols) return;
  Packed<T, VEC> inputs[BATCH] = {};
  UNROLL for (int k = 0; k < BATCH; ++k) {
    if (tile.has(tile.first, k)) inputs[k] = load_packed<VEC>(z + tile.row(tile.first, k) * cols + tile.column);
  }
  UNROLL for (int k = 0; k < BATCH; ++k) {
    Floats<VEC> values;
    UNROLL for (int i = 0; i < VEC; ++i) values[i] = activate(inputs[k][i]);
    if (tile.has(tile.first, k)) store(a + tile.row(tile.first, k) * cols + tile.column, values);
  }
}
