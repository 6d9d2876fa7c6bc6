// g = -exp(log_rate) * softplus(a + shift), and beta = sigmoid(b).
//
// Traffic   One read of a and b, and one write of each result.
// Mapping   A thread takes one head of one token.
// Numerics  fp32. g keeps that type, and beta is rounded once.
// Requires  The results are contiguous. b and beta may both be null.

#include "gates.cuh"

KERNEL delta_gates_forward(const T* a, const T* b, const R* log_rate, const S* shift, float* g, T* beta,
                           i64 a_stride, i64 b_stride, i64 tokens, int heads) {
  const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x, token = at / heads;
  const int head = at - token * heads;
  if (token >= tokens) return;
  g[at] = -expf(to_float(log_rate[head])) * softplus(to_float(a[token * a_stride + head]) + to_float(shift[head]));
  if (b) beta[at] = from_float<T>(sigmoid(to_float(b[token * b_stride + head])));
}
