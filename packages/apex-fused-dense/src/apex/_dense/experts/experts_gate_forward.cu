// h = share * the gate of a row of `both`, to which its expert's bias is added first.
//
// The share, a pair's routing weight, commutes with the product that follows. Applied here, it
// needs no pass of its own, and backward need not keep that product's result.
//
// Traffic   One read of `both`, one write of h. The biases come from L2.
// Mapping   A warp takes one pair.
// Numerics  fp32, rounded once at the store.
// Requires  Contiguous matrices; their pointers and `cols` aligned to VEC elements.

#include "halves.cuh"

KERNEL experts_gate_forward(const T* __restrict__ both, const S* shares, const int* places, T* __restrict__ h,
                            const T* __restrict__ biases, const INDEX* indices, int pairs, int cols, float limit,
                            float alpha, float offset) {
  const int pair = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
  const i64 row = pair < pairs ? places[pair] : -1;
  if (row < 0) return;
  const float share = to_float(shares[pair]);
  const T* bias = BIASED ? biases + PARTS * i64(indices[pair]) * cols : nullptr;
  const Gate gate{limit, alpha, 1.0f / alpha, offset};
  for (int column = threadIdx.x % WARP * VEC; column < cols; column += WARP * VEC) {
    const Halves halves = load_biased(both + PARTS * row * cols, bias, column, cols);
    Floats<VEC> values;
    UNROLL for (int i = 0; i < VEC; ++i) {
      const Factors factors = gate(halves.gate[i], halves.up[i]);
      values[i] = share * (factors.gate.value * factors.up.value);
    }
    store(h + row * cols + column, values);
  }
}
