// The gradients of h = activation(gate) * up, and h again unless it is null. `dgate` may be `dh`.
//
// Traffic   One read of dh, gate and up, one write of each result.
// Numerics  fp32, rounded once at the store.
// Requires  Contiguous dh and h; every pointer, stride and `cols` aligned to VEC elements.

#include "../include/gate.cuh"
#include "../include/tile.cuh"

KERNEL gate_backward(const T* dh, const T* gate, const T* up, T* dgate, T* dup, T* h, i64 gate_stride,
                     i64 up_stride, i64 gradient_stride, float limit, float alpha, float offset, i64 rows,
                     i64 cols, u32 strips, u32 groups, int shift) {
  const Tile tile(rows, strips, groups, shift);
  if (tile.column >= cols) return;
  const Gate factors_of{limit, alpha, 1.0f / alpha, offset};
  Packed<T, VEC> grads[BATCH] = {}, gates[BATCH] = {}, ups[BATCH] = {};
  UNROLL for (int k = 0; k < BATCH; ++k) {
    if (!tile.has(tile.first, k)) continue;
    const i64 row = tile.row(tile.first, k);
    grads[k] = load_packed<VEC>(dh + row * cols + tile.column);
    gates[k] = load_packed<VEC>(gate + row * gate_stride + tile.column);
    ups[k] = load_packed<VEC>(up + row * up_stride + tile.column);
  }
  UNROLL for (int k = 0; k < BATCH; ++k) {
    Floats<VEC> of_gate, of_up, values;
    UNROLL for (int i = 0; i < VEC; ++i) {
      const Factors factors = factors_of(gates[k][i], ups[k][i]);
      of_gate[i] = grads[k][i] * (factors.up.value * factors.gate.slope);
      of_up[i] = grads[k][i] * (factors.gate.value * factors.up.slope);
      values[i] = factors.gate.value * factors.up.value;
    }
    if (!tile.has(tile.first, k)) continue;
    const i64 row = tile.row(tile.first, k);
    store(dgate + row * gradient_stride + tile.column, of_gate);
    store(dup + row * gradient_stride + tile.column, of_up);
    if (h) store(h + row * cols + tile.column, values);
  }
}
