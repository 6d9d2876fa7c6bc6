// The gradients of h = share * activation(gate) * up. `dh` is overwritten with h.
//
// Traffic   One read of dh and `both`, one write of h and `dboth`.
// Mapping   A warp takes one pair.
// Numerics  fp32 in a fixed order, rounded once at the store.
// Requires  Contiguous matrices; their pointers and `cols` aligned to VEC elements.

#include "../include/activation.cuh"
#include "row_reduce.cuh"

KERNEL experts_gate_backward(T* dh, const T* __restrict__ both, const S* shares, const int* places,
                             T* __restrict__ dboth, S* dshares, int pairs, int cols) {
  const int pair = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (pair >= pairs) return;
  const i64 row = places[pair];
  const float share = to_float(shares[pair]);
  Floats<1> dshare = {};
  for (int column = lane * VEC; column < cols && row >= 0; column += WARP * VEC) {
    const i64 at = 2 * row * cols + column;
    const Floats<VEC> gate = load<VEC>(both + at), up = load<VEC>(both + at + cols);
    const Floats<VEC> grad = load<VEC>(dh + row * cols + column);
    Floats<VEC> of_gate, of_up, h;
    UNROLL for (int i = 0; i < VEC; ++i) {
      const Point point = curve<KIND>(gate[i]);
      const float gated = point.value * up[i], scaled = grad[i] * share;
      dshare[0] += grad[i] * gated;
      of_gate[i] = scaled * (up[i] * point.slope);
      of_up[i] = scaled * point.value;
      h[i] = share * gated;
    }
    store(dboth + at, of_gate);
    store(dboth + at + cols, of_up);
    store(dh + row * cols + column, h);
  }
  dshare = lane_reduce<WARP>(dshare, Sum());
  if (lane == 0) dshares[pair] = from_float<S>(dshare[0]);
}
