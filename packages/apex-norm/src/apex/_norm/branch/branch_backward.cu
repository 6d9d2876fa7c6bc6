// The backward of branch_forward. With n the normalized value and g = gain * dy,
// dh = rstd * (g - mean(g) - n * mean(g * n)) + dtotal, which is the residual's gradient, and
// dx = dropout(gate * dh). Over a sample's rows, dgate = sum(dh * dropout(x)), dweight = sum(dy * n)
// and dbias = sum(dy).
//
// Traffic   One read of dy, h and dtotal, and for GATE_GRAD of x. One write of dx and of dresidual.
//           The statistics are found again, and so are dropout's draws.
// Mapping   See branch.cuh. `teams` blocks share a sample, and walk down it with the column sums in
//           registers. Each writes one row of partial sums for each table.
// Numerics  fp32, rounded once, in a fixed order.
// Requires  Contiguous matrices, and all rows aligned to a vector. `dx` and `dresidual` may be null.
//           `partials` is [GATE_GRAD + WEIGHT_GRAD + BIAS_GRAD, teams, samples, cols].

#include "branch.cuh"

// Adds up the block's groups.
INLINE void write_partials(const Vector (&sums)[VECS], float* target, int cols) {
  if constexpr (GROUPS == 1) {
    UNROLL for (int v = 0; v < VECS; ++v) {
      if (column(v) < cols) store(target + column(v), sums[v]);
    }
  } else {
    __shared__ __align__(16) float table[GROUPS][SPAN];
    __syncthreads();
    UNROLL for (int v = 0; v < VECS; ++v) store(&table[group()][column(v)], sums[v]);
    __syncthreads();
    for (int at = threadIdx.x; at < cols; at += THREADS) {
      float sum = 0.0f;
      UNROLL for (int g = 0; g < GROUPS; ++g) sum += table[g][at];
      target[at] = sum;
    }
  }
}

KERNEL branch_backward(const Y* __restrict__ dy, const D* __restrict__ dtotal, const H* __restrict__ saved,
                       const S* __restrict__ x, const G* __restrict__ gate, const W* __restrict__ weight,
                       const i64* seed, X* __restrict__ dx, R* __restrict__ dresidual, float* partials,
                       i64 gate_step, i64 weight_step, u32 teams, u32 per_sample, int cols, u32 threshold,
                       float scale, float eps) {
  const u32 sample = blockIdx.x / teams, team = blockIdx.x % teams;
  const Dropout dropout(seed, threshold, scale);
  gate += sample * gate_step, weight += sample * weight_step;
  RowReducer<ROW_THREADS> reducer;
  Vector dgate[VECS] = {}, dweight[VECS] = {}, dbias[VECS] = {};

  for (u32 lead = team * GROUPS; lead < per_sample; lead += teams * GROUPS) {
    const i64 start = (i64(sample) * per_sample + lead + group()) * cols;
    const auto owns = [&](int v) { return lead + group() < per_sample && column(v) < cols; };
    Packed<Y, VEC> dys[VECS] = {};
    Packed<H, VEC> hs[VECS] = {};
    Packed<D, VEC> dtotals[VECS] = {};
    Packed<S, VEC> xs[VECS] = {};
    UNROLL for (int v = 0; v < VECS; ++v) {
      if (!owns(v)) continue;
      const i64 at = start + column(v);
      if (NORM) hs[v] = load_packed<VEC>(saved + at), dys[v] = load_packed<VEC>(dy + at);
      if (HAS_DTOTAL) dtotals[v] = load_packed<VEC>(dtotal + at);
      if (GATE_GRAD) xs[v] = load_packed<VEC>(x + at);
    }

    Vector h[VECS], g[VECS] = {};
    float rstd = 0.0f, slope = 0.0f, offset = 0.0f;
    if (NORM) {
      UNROLL for (int v = 0; v < VECS; ++v) {
        h[v] = unpack(hs[v]);
        if (owns(v)) g[v] = times(unpack(dys[v]), gain(weight + column(v)));
      }
      center(h, cols, reducer);
      Floats<3> sums = {};
      UNROLL for (int v = 0; v < VECS; ++v) {
        UNROLL for (int i = 0; i < VEC; ++i) sums[0] += h[v][i] * h[v][i], sums[1] += g[v][i] * h[v][i], sums[2] += g[v][i];
      }
      sums = reducer.sum(sums);
      const float share = 1.0f / cols;
      rstd = rsqrtf(sums[0] * share + eps);
      slope = sums[1] * share * rstd, offset = CENTERED ? sums[2] * share : 0.0f;
    }

    UNROLL for (int v = 0; v < VECS; ++v) {
      if (!owns(v)) continue;
      const i64 at = start + column(v);
      Vector dh = unpack(dtotals[v]);
      UNROLL for (int i = 0; NORM && i < VEC; ++i) {
        const float n = h[v][i] * rstd;
        dh[i] += rstd * (g[v][i] - offset - n * slope);
        dweight[v][i] += dys[v][i] * n;
        dbias[v][i] += dys[v][i];
      }
      if (dresidual) store(dresidual + at, dh);
      dh = dropout(dh, at);
      if (GATE_GRAD) dgate[v] = Sum()(dgate[v], times(dh, unpack(xs[v])));
      if (dx) store(dx + at, HAS_GATE ? times(dh, load<VEC>(gate + column(v))) : dh);
    }
  }

  const i64 table = i64(gridDim.x) * cols;
  partials += (i64(team) * (gridDim.x / teams) + sample) * cols;
  if (GATE_GRAD) write_partials(dgate, partials, cols);
  if (WEIGHT_GRAD) write_partials(dweight, partials + GATE_GRAD * table, cols);
  if (BIAS_GRAD) write_partials(dbias, partials + (GATE_GRAD + WEIGHT_GRAD) * table, cols);
}
