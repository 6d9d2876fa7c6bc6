// h = share * activation(gate) * up, where gate and up are the halves of a row of `both`.
//
// The share, a pair's routing weight, commutes with the product that follows. Applied here, it
// needs no pass of its own, and backward need not keep that product's result.
//
// Traffic   One read of `both`, one write of h.
// Mapping   A warp takes one pair.
// Numerics  fp32, rounded once at the store.
// Requires  Contiguous matrices; their pointers and `cols` aligned to VEC elements.

#include "../include/activation.cuh"

KERNEL experts_gate_forward(const T* __restrict__ both, const S* shares, const int* places, T* __restrict__ h,
                            int pairs, int cols) {
  const int pair = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
  const i64 row = pair < pairs ? places[pair] : -1;
  if (row < 0) return;
  const float share = to_float(shares[pair]);
  for (int column = threadIdx.x % WARP * VEC; column < cols; column += WARP * VEC) {
    const i64 at = 2 * row * cols + column;
    const Floats<VEC> gate = load<VEC>(both + at), up = load<VEC>(both + at + cols);
    Floats<VEC> values;
    UNROLL for (int i = 0; i < VEC; ++i) values[i] = share * (curve<KIND>(gate[i]).value * up[i]);
    store(h + row * cols + column, values);
  }
}
