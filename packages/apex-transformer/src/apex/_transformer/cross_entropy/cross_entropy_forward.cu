// Cross entropy of each row, and the statistics from which backward rebuilds its softmax.
//
// Traffic   One read of the logits. Ignored rows are not read.
// Mapping   ROW_THREADS threads stream through a row, each with BATCH loads in flight.
// Requires  Elements of a row are adjacent.

#include "../include/cross_entropy.cuh"

KERNEL cross_entropy_forward(
    const T* __restrict__ logits, const i64* labels, const float* weights, const float* weight_sum,
    float* losses, float* shares, float* statistics, i64 rows, i64 stride, i64 ignore_index,
    int cols, float smoothing) {
  const int lane = threadIdx.x % ROW_THREADS;
  const i64 row = i64(blockIdx.x) * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  const Target target(row < rows ? labels[row] : ignore_index, ignore_index, cols, smoothing, weights, weight_sum);
  if (row < rows) target.check(labels[row], cols);
  const T* x = logits + row * stride;
  const RowSpan span(x, target.ignored ? 0 : cols);
  const float labelled = lane == 0 && target.col >= 0 ? to_float(x[target.col]) : 0.0f;

  Statistics seen;
  seen.add_vectors<ROW_THREADS>(x + span.head, span, lane, span.vectors, target);
  if (lane < span.edges) seen.add_edge(x, span.edge_col(lane), target);
  RowReducer<ROW_THREADS> reducer;
  seen.merge(reducer);

  if (lane == 0 && row < rows) {
    losses[row] = seen.loss(labelled, target);
    shares[row] = target.share;
    store(statistics + 2 * row, target.ignored ? Floats<2>{} : Floats<2>{{seen.maximum, seen.log_sum()}});
  }
}
