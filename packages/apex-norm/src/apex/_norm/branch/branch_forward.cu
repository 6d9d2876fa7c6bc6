// h = residual + gate * dropout(x), and with NORM y = (h - mean) * rstd * gain + bias.
//
// Traffic   One read of x and the residual, one write of h and y. The parameters come from caches.
// Mapping   See branch.cuh. A block takes its rows and ends.
// Numerics  fp32, rounded once. The norm is that of h as stored, and its variance sums centred values.
// Requires  Contiguous matrices, and all rows aligned to a vector.

#include "branch.cuh"

KERNEL branch_forward(const X* __restrict__ x, const R* __restrict__ residual, const G* __restrict__ gate,
                      const W* __restrict__ weight, const B* __restrict__ bias, const i64* seed,
                      Y* __restrict__ y, H* __restrict__ total, i64 gate_step, i64 weight_step, i64 bias_step,
                      u32 rows, u32 per_sample, int cols, u32 threshold, float scale, float eps) {
  const u32 row = blockIdx.x * GROUPS + group(), sample = row / per_sample;
  const i64 start = i64(row) * cols;
  const auto owns = [&](int v) { return row < rows && column(v) < cols; };
  const Dropout dropout(seed, threshold, scale);

  Packed<X, VEC> xs[VECS] = {};
  Packed<R, VEC> residuals[VECS] = {};
  UNROLL for (int v = 0; v < VECS; ++v) {
    if (!owns(v)) continue;
    xs[v] = load_packed<VEC>(x + start + column(v));
    if (HAS_RESIDUAL) residuals[v] = load_packed<VEC>(residual + start + column(v));
  }
  Vector h[VECS];
  UNROLL for (int v = 0; v < VECS; ++v) {
    h[v] = unpack(xs[v]);
    if (!HAS_RESIDUAL || !owns(v)) continue;
    h[v] = dropout(h[v], start + column(v));
    if (HAS_GATE) h[v] = times(h[v], load<VEC>(gate + sample * gate_step + column(v)));
    const Packed<H, VEC> stored = pack<H>(Sum()(h[v], unpack(residuals[v])));
    store_packed(total + start + column(v), stored);
    h[v] = unpack(stored);
  }
  if (!NORM) return;

  RowReducer<ROW_THREADS> reducer;
  center(h, cols, reducer);
  float squares = 0.0f;
  UNROLL for (int v = 0; v < VECS; ++v) {
    UNROLL for (int i = 0; i < VEC; ++i) squares += h[v][i] * h[v][i];
  }
  const float rstd = rsqrtf(reducer.sum(squares) / cols + eps);
  UNROLL for (int v = 0; v < VECS; ++v) {
    if (!owns(v)) continue;
    const Vector w = gain(weight + sample * weight_step + column(v));
    Vector out = HAS_BIAS ? load<VEC>(bias + sample * bias_step + column(v)) : Vector{};
    UNROLL for (int i = 0; i < VEC; ++i) out[i] += h[v][i] * rstd * w[i];
    store(y + start + column(v), out);
  }
}
