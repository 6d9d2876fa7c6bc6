// The gradients of h = silu(gate) * up, and h again unless it is null. `dgate` may be `dh`.
//
// Traffic   One read of dh, gate and up, one write of each result.
// Numerics  fp32, rounded once at the store.
// Requires  Contiguous dh and results; every pointer, stride and `cols` aligned to VEC elements.

#include "activation.cuh"
#include "tile.cuh"

KERNEL silu_gate_backward(const T* dh, const T* gate, const T* up, T* dgate, T* dup, T* h, i64 gate_stride,
                          i64 up_stride, i64 rows, i64 cols, u32 strips, u32 groups, int shift) {
  const Tile tile(rows, strips, groups, shift);
  if (tile.column >= cols) return;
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
      const Point point = silu(gates[k][i]);
      of_gate[i] = grads[k][i] * (ups[k][i] * point.slope);
      of_up[i] = grads[k][i] * point.value;
      values[i] = point.value * ups[k][i];
    }
    if (!tile.has(tile.first, k)) continue;
    const i64 at = tile.row(tile.first, k) * cols + tile.column;
    store(dgate + at, of_gate);
    store(dup + at, of_up);
    if (h) store(h + at, values);
  }
}
