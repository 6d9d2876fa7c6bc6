// The gradients of what experts_gate_forward computes. `dh` is overwritten with h.
//
// Traffic   One read of dh and `both`, one write of h and `dboth`. The biases come from L2.
// Mapping   A warp takes one pair.
// Numerics  fp32 in a fixed order, rounded once at the store.
// Requires  Contiguous matrices; their pointers and `cols` aligned to VEC elements.

#include "halves.cuh"
#include "row_reduce.cuh"

KERNEL experts_gate_backward(T* dh, const T* __restrict__ both, const S* shares, const int* places,
                             T* __restrict__ dboth, S* dshares, const T* __restrict__ biases, const INDEX* indices,
                             int pairs, int cols, float limit, float alpha, float offset) {
  const int pair = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (pair >= pairs) return;
  const i64 row = places[pair];
  const float share = to_float(shares[pair]);
  const T* bias = BIASED ? biases + PARTS * i64(indices[pair]) * cols : nullptr;
  const Gate gate{limit, alpha, 1.0f / alpha, offset};
  Floats<1> dshare = {};
  for (int column = lane * VEC; column < cols && row >= 0; column += WARP * VEC) {
    const Halves halves = load_biased(both + PARTS * row * cols, bias, column, cols);
    const Floats<VEC> grad = load<VEC>(dh + row * cols + column);
    Halves grads;
    Floats<VEC> h;
    UNROLL for (int i = 0; i < VEC; ++i) {
      const Factors factors = gate(halves.gate[i], halves.up[i]);
      const float gated = factors.gate.value * factors.up.value, scaled = grad[i] * share;
      dshare[0] += grad[i] * gated;
      grads.gate[i] = scaled * (factors.up.value * factors.gate.slope);
      grads.up[i] = scaled * (factors.gate.value * factors.up.slope);
      h[i] = share * gated;
    }
    store_halves(dboth + PARTS * row * cols, column, cols, grads);
    store(dh + row * cols + column, h);
  }
  dshare = lane_reduce<WARP>(dshare, Sum());
  if (lane == 0) dshares[pair] = from_float<S>(dshare[0]);
}
