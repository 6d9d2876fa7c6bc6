// For each cell: the log-sum-exp of its logits, and the log-probabilities of its two moves.
//
// Traffic   One read of the logits of the cells. Padding is not read.
// Mapping   The blocks of one x take a frame, and their warps take turns with its steps.
// Requires  Contiguous tensors. `log_sums` is null if x already holds log-probabilities.

#include "../include/utterance.cuh"
#include "row_reduce.cuh"
#include "row_span.cuh"

struct LogSum {
  float maximum = LOWEST, sum = 0.0f;

  INLINE void raise(float candidate) {
    candidate = fmaxf(candidate, maximum);
    sum *= exp_below(maximum, candidate), maximum = candidate;
  }

  template <int N> INLINE void add(const Floats<N>& values) {
    float highest = values[0];
    UNROLL for (int i = 1; i < N; ++i) highest = fmaxf(highest, values[i]);
    raise(highest);
    UNROLL for (int i = 0; i < N; ++i) sum += exp_below(values[i], maximum);
  }
};

KERNEL loss_scores(
    const T* __restrict__ x, const i64* __restrict__ labels, const i64* f_len, const i64* y_len, const i64* ends,
    float* __restrict__ scores, float* __restrict__ log_sums, i64 rows, int batch, int max_frames,
    int max_steps, int cols, int blank) {
  constexpr int WARPS = THREADS / WARP;
  const int b = blockIdx.x / max_frames, t = blockIdx.x % max_frames, lane = threadIdx.x % WARP;
  const Utterance own(b, f_len[b], y_len[b] + 1, ends, rows, batch, max_frames, max_steps);
  if (t >= own.frames) return;

  for (int u = blockIdx.y * WARPS + threadIdx.x / WARP; u < own.steps; u += gridDim.y * WARPS) {
    const T* row = x + own.row(t, u) * cols;
    const i64 label = u + 1 < own.steps ? labels[i64(b) * (max_steps - 1) + u] : blank;
    float maximum = 0.0f, log_sum = 0.0f;
    if (log_sums) {
      const RowSpan span(row, cols);
      LogSum seen;
      for (int first = lane; first < span.vectors; first += BATCH * WARP) {
        Vector values[BATCH];
        UNROLL for (int i = 0; i < BATCH; ++i) {
          if (first + i * WARP < span.vectors) values[i] = load_packed<VEC>(row + span.vector_col(first + i * WARP));
        }
        UNROLL for (int i = 0; i < BATCH; ++i) {
          if (first + i * WARP < span.vectors) seen.add(unpack(values[i]));
        }
      }
      if (lane < span.edges) seen.add(load<1>(row + span.edge_col(lane)));
      RowReducer<WARP> reducer;
      seen.raise(reducer.max(seen.maximum));
      maximum = seen.maximum, log_sum = LN_2 * fast_log2(reducer.sum(seen.sum));
    }
    if (lane < 2) {
      const i64 cell = i64(blockIdx.x) * max_steps + u, col = lane ? label : blank;
      if (u64(col) < u64(cols)) scores[2 * cell + lane] = to_float(row[col]) - maximum - log_sum;
      if (log_sums && lane == 0) log_sums[cell] = maximum + log_sum;
    }
  }
}
