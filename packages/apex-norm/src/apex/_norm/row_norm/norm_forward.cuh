// LayerNorm (CENTERED) and RMSNorm forward: h = x + residual, y = (h - mean) * rstd * gain + bias.
//
// Traffic   One read of x and the residual, one write of y and h: the row waits in registers.
// Mapping   See row_tile.cuh. With STAGES = 0 a block takes its rows straight from memory and ends.
//           Otherwise it walks down the matrix, holds the parameters, and fetches STAGES rows ahead.
// Numerics  fp32, rounded once. Statistics are those of h as stored, which backward will read.
//           The variance sums centred values wherever the mean could cancel more than one bit
//           of it. The summation order is fixed.
// Requires  Contiguous matrices; all pointers aligned to 16 bytes. `statistics` is null, or
//           [1 + CENTERED, rows]: rstd, then the mean.

#include "row_tile.cuh"

struct Moments {
  float mean, squares;  // The sum of squares is taken about the mean.
};

INLINE Moments moments_of(const Vector (&h)[VECS], const Tile& tile, float count, RowSum<CLUSTER>& row_sum) {
  Floats<2> plain = {};
  UNROLL for (int v = 0; v < VECS; ++v) {
    Floats<2> part = {};
    UNROLL for (int i = 0; i < VEC; ++i) part[0] += h[v][i], part[1] += h[v][i] * h[v][i];
    plain = Sum()(plain, part);
  }
  if (!CENTERED) return {0.0f, row_sum.sum(plain[1])};

  // Most rows need no second reduction. Rows that share their barriers cannot part ways.
  constexpr bool MAY_STOP = GROUPS == 1 || ROW_THREADS == WARP;
  plain = MAY_STOP ? row_sum.sum(plain) : Floats<2>{{row_sum.sum(plain[0]), 0.0f}};
  const float share = fast_reciprocal(count), estimate = plain[0] * share, offset = plain[0] * estimate;
  if (MAY_STOP && 2.0f * offset <= plain[1] && is_finite(plain[1])) return {estimate, plain[1] - offset};

  // What the centred values still add up to is the rounding error of the first estimate.
  Floats<2> sums = {};
  UNROLL for (int v = 0; v < VECS; ++v) {
    if (!tile.touches(v)) continue;
    Vector centred;
    UNROLL for (int i = 0; i < VEC; ++i) centred[i] = h[v][i] - estimate;
    centred = tile.masked(v, centred);
    UNROLL for (int i = 0; i < VEC; ++i) sums[0] += centred[i], sums[1] += centred[i] * centred[i];
  }
  sums = row_sum.sum(sums);
  const float error = sums[0] * share, squares = sums[1] - sums[0] * error;
  return {estimate + error, squares < 0.0f ? 0.0f : squares};
}

// Each part is (mean, squares, count, unused).
INLINE Moments merged(const Floats<4>* parts, const Tile& tile, RowSum<CLUSTER>& row_sum) {
  const float pivot = parts[0][0];
  float offset = 0.0f, squares = 0.0f;
  for (int p = tile.lane; p < gridDim.y; p += ROW_THREADS) offset += (parts[p][0] - pivot) * parts[p][2];
  const float mean = pivot + row_sum.sum(offset) * fast_reciprocal(tile.cols);
  for (int p = tile.lane; p < gridDim.y; p += ROW_THREADS) {
    const float distance = parts[p][0] - mean;
    squares += parts[p][1] + distance * parts[p][2] * distance;
  }
  return {mean, row_sum.sum(squares)};
}

INLINE void normalize_rows(const X* __restrict__ x, const R* __restrict__ residual, const W* __restrict__ weight,
                           const B* __restrict__ bias, Y* __restrict__ y, H* __restrict__ total, float* statistics,
                           Floats<4>* parts, i64 rows, int cols, float eps) {
  const Tile tile(cols);
  u8* shared = dynamic_shared<u8>();
  const Ring<X> x_ring(x, shared);
  const Ring<R> residual_ring(residual, shared, HAS_RESIDUAL);
  const auto fetch = [&](int stage, i64 row) {
    if (row < rows) {
      x_ring.fetch(tile, stage, row, rows);
      if (HAS_RESIDUAL) residual_ring.fetch(tile, stage, row, rows);
    }
    commit_copies();
  };
  Packed<W, VEC> weights[VECS] = {};
  Packed<B, VEC> biases[VECS] = {};
  const auto load_parameters = [&](int v) {
    if (HAS_WEIGHT) weights[v] = tile.load_parameter(weight, v);
    if (HAS_BIAS) biases[v] = tile.load_parameter(bias, v);
  };
  if (STAGES > 0) {
    UNROLL for (int s = 0; s < STAGES; ++s) fetch(s, tile.lead_row + tile.group() + s * tile.row_step);
    UNROLL for (int v = 0; v < VECS; ++v) load_parameters(v);
  }
  RowSum<CLUSTER> row_sum;

  int stage = 0;
  i64 lead = tile.lead_row;
  do {
    const i64 row = lead + tile.group();
    const bool live = GROUPS == 1 || row < rows;
    Packed<X, VEC> xs[VECS] = {};
    Packed<R, VEC> residuals[VECS] = {};
    if (STAGES > 0) wait_copies<(STAGES > 0 ? STAGES - 1 : 0)>();
    UNROLL for (int v = 0; v < VECS; ++v) {
      if (!live || !tile.touches(v)) continue;
      const i64 at = row * tile.cols + tile.first + v * ROW_THREADS * VEC;
      xs[v] = STAGES > 0 ? x_ring.read(stage, v) : load_packed<VEC>(x + at);
      if (HAS_RESIDUAL) residuals[v] = STAGES > 0 ? residual_ring.read(stage, v) : load_packed<VEC>(residual + at);
    }
    Vector h[VECS];
    UNROLL for (int v = 0; v < VECS; ++v) {
      h[v] = unpack(xs[v]);
      if (HAS_RESIDUAL) {
        h[v] = unpack(pack<H>(Sum()(h[v], unpack(residuals[v]))));
        if (PASS != GATHER && live && tile.touches(v)) tile.write(total, row, v, h[v]);
      }
      h[v] = tile.masked(v, h[v]);
    }
    if (STAGES > 0) {
      fetch(stage, row + STAGES * tile.row_step);
      stage = stage + 1 < STAGES ? stage + 1 : 0;
    }

    if (PASS == GATHER) {
      const int start = tile.part_start - tile.shift(0);
      const float count = larger(smaller(start + SPAN, tile.cols) - larger(start, 0), 0);
      const Moments part = moments_of(h, tile, larger(count, 1.0f), row_sum);
      if (tile.lane == 0) parts[row * gridDim.y + blockIdx.y] = {{part.mean, part.squares, count, 0.0f}};
      continue;
    }
    const Moments moments = PASS == FINISH ? merged(parts + row * gridDim.y, tile, row_sum)
                                           : moments_of(h, tile, tile.cols, row_sum);
    const float rstd = rsqrtf(moments.squares * fast_reciprocal(tile.cols) + eps);
    if (!live) continue;
    if (statistics != nullptr && tile.leads_row()) {
      statistics[row] = rstd;
      if (CENTERED) statistics[rows + row] = moments.mean;
    }
    UNROLL for (int v = 0; v < VECS; ++v) {
      if (!tile.touches(v)) continue;
      if (STAGES == 0) load_parameters(v);
      const Vector w = HAS_WEIGHT ? unpack_held(weights[v]) : Vector{};
      const Vector b = HAS_BIAS ? unpack_held(biases[v]) : Vector{};
      Vector out;
      UNROLL for (int i = 0; i < VEC; ++i) {
        const float normalized = (h[v][i] - moments.mean) * rstd;
        out[i] = HAS_BIAS ? normalized * gain(w[i]) + b[i] : normalized * gain(w[i]);
      }
      tile.write(y, row, v, out);
    }
  } while (STAGES > 0 && (lead += tile.row_step) < rows);
}

#define NORM_FORWARD(name)                                                                     \
  name(const X* x, const R* residual, const W* weight, const B* bias, Y* y, H* total,         \
       float* statistics, Floats<4>* parts, i64 rows, int cols, float eps) {                   \
    normalize_rows(x, residual, weight, bias, y, total, statistics, parts, rows, cols, eps);  \
  }
