// The gradient of the loss. With P the share of the probability that takes a cell or a move:
//
//   dx[v] = dloss * (P(cell) * softmax(x)[v] - [v = blank] * P(down) - [v = label] * P(across))
//
// Traffic   One read of the logits of the cells, and one write of dx, which is 0 in the padding.
// Mapping   As in loss_scores.
// Requires  x and dx are aligned alike. If `log_sums` is null, x holds log-probabilities, whose
//           gradient lacks the first term.

#include "../include/utterance.cuh"
#include "row_span.cuh"

INLINE void fill(T* row, int cols, float value) {
  const RowSpan span(row, cols);
  const int lane = threadIdx.x % WARP;
  for (int vector = lane; vector < span.vectors; vector += WARP) store(row + span.vector_col(vector), repeated<VEC>(value));
  if (lane < span.edges) store(row + span.edge_col(lane), repeated<1>(value));
}

struct Gradient {
  int blank, label;
  float log_sum, cell, down, across;  // The last three are dloss * P.
  bool normalizes;

  template <int N> INLINE Floats<N> at(const Floats<N>& x, int col) const {
    Floats<N> dx;
    UNROLL for (int i = 0; i < N; ++i) dx[i] = normalizes ? cell * exp_below(x[i], log_sum) : 0.0f;
    if (u32(blank - col) < N || u32(label - col) < N) {
      UNROLL for (int i = 0; i < N; ++i) dx[i] -= (col + i == blank ? down : 0.0f) + (col + i == label ? across : 0.0f);
    }
    return dx;
  }
};

KERNEL loss_backward(
    const float* __restrict__ dlosses, const T* __restrict__ x, const i64* __restrict__ labels, const i64* f_len,
    const i64* y_len, const i64* ends, const float* __restrict__ alpha, const float* __restrict__ beta,
    const float* __restrict__ log_sums, T* __restrict__ dx, i64 rows, int batch, int max_frames,
    int max_steps, int cols, int blank) {
  constexpr int WARPS = THREADS / WARP;
  const int b = blockIdx.x / max_frames, t = blockIdx.x % max_frames, lane = threadIdx.x % WARP;
  const int warp = blockIdx.y * WARPS + threadIdx.x / WARP, warps = gridDim.y * WARPS;
  const Utterance own(b, f_len[b], y_len[b] + 1, ends, rows, batch, max_frames, max_steps);
  const int steps = t < own.frames ? own.steps : 0;

  for (int u = warp; u < steps; u += warps) {
    const T* row = x + own.row(t, u) * cols;
    T* drow = dx + own.row(t, u) * cols;
    const RowSpan span(row, cols);
    Vector values[BATCH];
    const auto fetch = [&](int first) {
      UNROLL for (int i = 0; i < BATCH; ++i) {
        if (first + i * WARP < span.vectors) values[i] = load_packed<VEC>(row + span.vector_col(first + i * WARP));
      }
    };
    fetch(lane);

    const i64 cell = i64(blockIdx.x) * max_steps + u;
    const bool last = u + 1 == steps;
    const i64 label = last ? blank : labels[i64(b) * (max_steps - 1) + u];
    const int col = u64(label) < u64(cols) ? int(label) : blank;  // Forward refuses a bad one.
    const float before = alpha[cell] - beta[i64(b) * max_frames * max_steps], dloss = dlosses[b];
    const float below = t + 1 < own.frames ? beta[cell + max_steps] : last ? 0.0f : -infinity();
    const float beside = last ? -infinity() : beta[cell + 1], log_sum = log_sums ? log_sums[cell] : 0.0f;
    const float down = dloss * exp_below(before + below + to_float(row[blank]), log_sum);
    const float across = dloss * exp_below(before + beside + to_float(row[col]), log_sum);
    // Every path through a cell leaves by one of its moves. This way a row of dx sums to zero.
    const Gradient gradient{blank, col, log_sum, down + across, down, across, log_sums != nullptr};

    for (int first = lane; first < span.vectors; fetch(first += BATCH * WARP)) {
      UNROLL for (int i = 0; i < BATCH; ++i) {
        const int at = span.vector_col(first + i * WARP);
        if (first + i * WARP < span.vectors) store(drow + at, gradient.at(unpack(values[i]), at));
      }
    }
    if (lane < span.edges) store(drow + span.edge_col(lane), gradient.at(load<1>(row + span.edge_col(lane)), span.edge_col(lane)));
  }

  for (int u = steps + warp; !own.packed && u < max_steps; u += warps) fill(dx + own.row(t, u) * cols, cols, 0.0f);
  for (i64 row = own.spare + i64(t) * warps + warp; row < own.end; row += i64(max_frames) * warps) {
    fill(dx + row * cols, cols, 0.0f);
  }
}
