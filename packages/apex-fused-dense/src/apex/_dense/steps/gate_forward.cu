// h = activation(gate) * up. `h` may be `gate` or `up`.
//
// Traffic   One read of gate and of up, one write of h.
// Numerics  fp32, rounded once at the store.
// Requires  A contiguous h; every pointer, stride and `cols` aligned to VEC elements.

#include "../include/gate.cuh"
#include "../include/tile.cuh"

KERNEL gate_forward(const T* gate, const T* up, T* h, i64 gate_stride, i64 up_stride, float limit,
                    float alpha, float offset, i64 rows, i64 cols, u32 strips, u32 groups, int shift) {
  const Tile tile(rows, strips, groups, shift);
  if (tile.column >= cols) return;
  const Gate factors_of{limit, alpha, 1.0f / alpha, offset};
  Packed<T, VEC> gates[BATCH] = {}, ups[BATCH] = {};
  UNROLL for (int k = 0; k < BATCH; ++k) {
    if (!tile.has(tile.first, k)) continue;
    const i64 row = tile.row(tile.first, k);
    gates[k] = load_packed<VEC>(gate + row * gate_stride + tile.column);
    ups[k] = load_packed<VEC>(up + row * up_stride + tile.column);
  }
  UNROLL for (int k = 0; k < BATCH; ++k) {
    Floats<VEC> values;
    UNROLL for (int i = 0; i < VEC; ++i) {
      const Factors factors = factors_of(gates[k][i], ups[k][i]);
      values[i] = factors.gate.value * factors.up.value;
    }
    if (tile.has(tile.first, k)) store(h + tile.row(tile.first, k) * cols + tile.column, values);
  }
}
