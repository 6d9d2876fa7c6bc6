// Lets a sink z take its part of each result: with the log-sum-exp L of the scores without it, a
// row becomes sigmoid(L - z) times itself, and L becomes logaddexp(L, z). Both change in place.
//
// Traffic   One read and one write of the results.
// Mapping   LANES lanes take the row of one token and head.
// Numerics  fp32, rounded once. A query that sees no key has an infinite L, which stays.
// Requires  Rows whose channels are adjacent, aligned to 16 bytes. `sums` is [heads, tokens].

constexpr int VEC = 8;

KERNEL sinks_forward(T* out, float* sums, const float* sinks, i64 token_stride, i64 head_stride, i64 tokens, int heads,
                     int width) {
  const i64 row = (i64(blockIdx.x) * THREADS + threadIdx.x) / LANES, token = row / heads;
  const int head = row - token * heads, lane = threadIdx.x % LANES;
  const bool is_real = token < tokens;
  const float sink = larger(sinks[head], -3e38f);  // It may be switched off, beside a sum of -inf.
  float sum = is_real && lane == 0 ? sums[head * tokens + token] : 0.0f;
  sum = __shfl_sync(ALL_LANES, sum, threadIdx.x % WARP - lane);
  if (!is_real) return;
  if (lane == 0) sums[head * tokens + token] = fmaxf(sum, sink) + log1pf(expf(-fabsf(sum - sink)));
  const float share = 1.0f / (1.0f + expf(sink - sum));
  for (int column = lane * VEC; column < width; column += LANES * VEC) {
    T* at = out + token * token_stride + head * head_stride + column;
    Floats<VEC> values = load<VEC>(at);
    UNROLL for (int i = 0; i < VEC; ++i) values[i] *= share;
    store(at, values);
  }
}
