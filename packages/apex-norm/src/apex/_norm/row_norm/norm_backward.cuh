// LayerNorm (CENTERED) and RMSNorm backward. With n the normalized value and g = gain * dy:
// dx = rstd * (g - mean(g) - n * mean(g * n)) + dtotal, dweight = sum(dy * n), dbias = sum(dy).
//
// Traffic   One read of the saved tensor, dy and dtotal; one write of dx, and a second as
//           dresidual if that has another type. Each block writes one row of partial sums.
// Mapping   See row_tile.cuh. Blocks walk down the matrix with the column sums in registers. Rows
//           wait in a ring of STAGES in shared memory, or with STAGES = 0 in registers.
// Numerics  fp32, rounded once, in a fixed order. FROM_OUTPUT recovers n from y, dividing by a gain
//           of at least `least_gain`.
// Requires  Contiguous matrices; all but the statistics aligned to 16 bytes. `partials` is
//           [WEIGHT_GRAD + BIAS_GRAD, blocks of rows, cols rounded up to 4].

#include "row_tile.cuh"

static_assert(STAGES != 1, "");
constexpr int AHEAD = STAGES == 0 ? 1 : STAGES - 1;  // Rows under way while one is worked on.

// Adds up the block's groups, and writes the result to its row of partial sums.
INLINE void write_partials(const Vector (&sums)[VECS], const Tile& tile, float* partials, int which) {
  float* table = dynamic_shared<float>();
  const int stride = ceil_div(tile.cols, 4) * 4;
  float* target = partials + (i64(which) * (gridDim.x / CLUSTER) + blockIdx.x / CLUSTER) * stride;
  if (GROUPS == 1 && !RAGGED) {
    UNROLL for (int v = 0; v < VECS; ++v) {
      if (tile.touches(v)) store(target + tile.column(v), sums[v]);
    }
    return;
  }
  __syncthreads();
  UNROLL for (int v = 0; v < VECS; ++v) {
    store(table + tile.group() * SPAN + (v * ROW_THREADS + tile.lane) * VEC, sums[v]);
  }
  __syncthreads();
  for (int at = threadIdx.x; at < SPAN; at += THREADS) {
    // Several groups mean one part, so `at` is a column. A lone group's shift moves its part.
    const int column = GROUPS > 1 ? at : tile.part_start - tile.shift(0) + at;
    if (u32(column) >= u32(tile.cols)) continue;
    float sum = 0.0f;
    _Pragma("unroll 8") for (int g = 0; g < GROUPS; ++g) sum += table[g * SPAN + at + (GROUPS > 1 ? tile.shift(g) : 0)];
    target[column] = sum;
  }
}

INLINE void differentiate_rows(const Y* dy, const S* saved, const H* dtotal, const W* weight, const B* bias,
                               const float* rstds, X* dx, R* dresidual, float* partials, Floats<2>* parts,
                               i64 rows, int cols, float least_gain) {
  constexpr bool HAS_MEAN = CENTERED && !FROM_OUTPUT;
  const float* means = rstds + rows;
  const Tile tile(cols);
  u8* shared = dynamic_shared<u8>();
  Rows<S> saved_rows(saved, shared);
  Rows<Y> dy_rows(dy, shared);
  Rows<H> dtotal_rows(dtotal, shared, HAS_DTOTAL);
  float* statistics = reinterpret_cast<float*>(shared) + threadIdx.x;  // [2][STAGES][THREADS]
  float next_rstd = 0.0f, next_mean = 0.0f;                            // Or these, if STAGES = 0.
  const auto fetch = [&](int stage, i64 row) {
    if (row < rows) {
      saved_rows.fetch(tile, stage, row, rows);
      dy_rows.fetch(tile, stage, row, rows);
      if (HAS_DTOTAL && PASS != GATHER) dtotal_rows.fetch(tile, stage, row, rows);
      if (STAGES == 0) {
        next_rstd = rstds[row];
        if (HAS_MEAN) next_mean = means[row];
      } else {
        copy_async<1>(statistics + stage * THREADS, rstds + row);
        if (HAS_MEAN) copy_async<1>(statistics + (STAGES + stage) * THREADS, means + row);
      }
    }
    if (STAGES > 0) commit_copies();
  };
  UNROLL for (int s = 0; s < AHEAD; ++s) fetch(s, tile.lead_row + tile.group() + s * tile.row_step);

  Packed<W, VEC> weights[VECS] = {};
  Packed<B, VEC> biases[VECS] = {};
  UNROLL for (int v = 0; v < VECS; ++v) {
    if (HAS_WEIGHT) weights[v] = tile.load_parameter(weight, v);
    if (HAS_BIAS) biases[v] = tile.load_parameter(bias, v);
  }
  Vector dweight[VECS] = {}, dbias[VECS] = {};
  const float largest = fast_sqrt(tile.cols);  // That a normalized value can be.
  RowSum<CLUSTER> row_sum;

  int stage = 0;
  for (i64 lead = tile.lead_row; lead < rows; lead += tile.row_step) {
    const i64 row = lead + tile.group();
    const bool live = GROUPS == 1 || row < rows;
    if (STAGES > 0) wait_copies<AHEAD - 1>();
    saved_rows.advance(), dy_rows.advance(), dtotal_rows.advance();
    const float rstd = STAGES == 0 ? next_rstd : statistics[stage * THREADS];
    const float mean = !HAS_MEAN ? 0.0f : STAGES == 0 ? next_mean : statistics[(STAGES + stage) * THREADS];
    fetch(stage > 0 ? stage - 1 : AHEAD, row + AHEAD * tile.row_step);
    const auto read = [&](int v, Vector& n, Vector& d, Vector& g) {
      n = unpack(saved_rows.read(stage, v));
      d = tile.masked(v, unpack(dy_rows.read(stage, v)));
      const Vector w = HAS_WEIGHT ? unpack_held(weights[v]) : Vector{};
      const Vector b = HAS_BIAS ? unpack_held(biases[v]) : Vector{};
      UNROLL for (int i = 0; i < VEC; ++i) {
        const float factor = gain(w[i]);
        g[i] = d[i] * factor;
        if (!FROM_OUTPUT) n[i] = (n[i] - mean) * rstd;
        if (FROM_OUTPUT && HAS_BIAS) n[i] -= b[i];
        if (FROM_OUTPUT && HAS_WEIGHT) {
          const float size = fmaxf(fabsf(factor), least_gain);
          n[i] *= fast_reciprocal(factor < 0.0f ? -size : size);
        }
        // A y that is coarser than the bias leaves a remainder, which a tiny gain would blow up.
        if (FROM_OUTPUT && HAS_BIAS && fabsf(n[i]) > largest) n[i] = n[i] < 0.0f ? -largest : largest;
      }
      n = tile.masked(v, n);
    };

    Floats<2> sums = {};
    if (live) {
      UNROLL for (int v = 0; v < VECS; ++v) {
        if (!tile.touches(v)) continue;
        Vector n, d, g;
        read(v, n, d, g);
        UNROLL for (int i = 0; i < VEC; ++i) {
          if (PASS != FINISH) sums[0] += g[i] * n[i], sums[1] += g[i];
          dweight[v][i] += d[i] * n[i];
          dbias[v][i] += d[i];
        }
      }
    }
    if (PASS == FINISH) {
      for (int p = tile.lane; p < gridDim.y; p += ROW_THREADS) sums = Sum()(sums, parts[row * gridDim.y + p]);
    }
    sums = CENTERED ? row_sum.sum(sums) : Floats<2>{{row_sum.sum(sums[0]), 0.0f}};
    if (STAGES > 0) asm volatile("" ::: "memory");  // Reading the row again costs less than registers to hold it.

    if (PASS == GATHER) {
      if (tile.lane == 0) parts[row * gridDim.y + blockIdx.y] = sums;
    } else if (live) {
      const float share = fast_reciprocal(tile.cols), slope = sums[0] * share, offset = sums[1] * share;
      UNROLL for (int v = 0; v < VECS; ++v) {
        if (!tile.touches(v)) continue;
        Vector n, d, g, out;
        read(v, n, d, g);
        UNROLL for (int i = 0; i < VEC; ++i) out[i] = rstd * ((CENTERED ? g[i] - offset : g[i]) - n[i] * slope);
        if (HAS_DTOTAL) out = Sum()(out, unpack(dtotal_rows.read(stage, v)));
        tile.write(dx, row, v, out);
        if (HAS_DRESIDUAL) tile.write(dresidual, row, v, out);
      }
    }
    stage = stage + 1 < STAGES ? stage + 1 : 0;
  }
  if (WEIGHT_GRAD && PASS != GATHER) write_partials(dweight, tile, partials, 0);
  if (BIAS_GRAD && PASS != GATHER) write_partials(dbias, tile, partials, WEIGHT_GRAD);
}

#define NORM_BACKWARD(name)                                                                      \
  name(const Y* dy, const S* saved, const H* dtotal, const W* weight, const B* bias,            \
       const float* statistics, X* dx, R* dresidual, float* partials, Floats<2>* parts,          \
       i64 rows, int cols, float least_gain) {                                                   \
    differentiate_rows(dy, saved, dtotal, weight, bias, statistics, dx, dresidual, partials,    \
                       parts, rows, cols, least_gain);                                           \
  }
