// Each token's term in the gradient of its head's sink z: -exp(z - L) * sum(dout * out).
//
// Traffic   One read of the results and of their gradients.
// Mapping   LANES lanes take the row of one token and head.
// Numerics  fp32 in a fixed order.
// Requires  Rows whose channels are adjacent, aligned to 16 bytes. `sums` and `terms` are [heads, tokens].

#include "row_reduce.cuh"

constexpr int VEC = 8;

KERNEL sinks_backward(const T* out, const float* sums, const float* sinks, const T* dout, float* terms,
                      i64 token_stride, i64 head_stride, i64 tokens, int heads, int width, i64 dout_token_stride,
                      i64 dout_head_stride) {
  const i64 row = (i64(blockIdx.x) * THREADS + threadIdx.x) / LANES, token = row / heads;
  const int head = row - token * heads, lane = threadIdx.x % LANES;
  Floats<1> delta = {};
  for (int column = lane * VEC; column < width && token < tokens; column += LANES * VEC) {
    const Floats<VEC> values = load<VEC>(out + token * token_stride + head * head_stride + column);
    const Floats<VEC> grads = load<VEC>(dout + token * dout_token_stride + head * dout_head_stride + column);
    UNROLL for (int i = 0; i < VEC; ++i) delta[0] += values[i] * grads[i];
  }
  delta = lane_reduce<LANES>(delta, Sum());
  const i64 at = head * tokens + token;
  if (lane == 0 && token < tokens) terms[at] = -expf(sinks[head] - sums[at]) * delta[0];
}
