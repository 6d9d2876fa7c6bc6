// Cross entropy of each row, whose logits are then OVERWRITTEN with their gradient.
//
// Traffic   One read and one write. Between its two passes a row waits in shared memory, STASH
//           vectors for each thread. The rest is read last and again first, so L2 mostly has it.
// Mapping   One block for each row. A thread touches only its own vectors, in either memory.
// Requires  Elements of a row are adjacent. Without `dlosses`, each loss has the gradient 1.
//
// The rows of `out` get the losses and the shares. With ENTROPY, two more get the entropies, and 1
// where no class is likelier than the label. With SQUARES too, two more get the mean logit and the
// log of the summed squares of the probabilities. Without GRADIENT, the logits are only read.

#include "../include/cross_entropy.cuh"

INLINE void overwrite(T* x, const T* body, const RowSpan& span, int begin, int end, const Gradient& gradient) {
  for (int first = begin + threadIdx.x; first < end; first += BATCH * THREADS) {
    Vector values[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      if (first + i * THREADS < end) values[i] = load_packed<VEC>(body + (first + i * THREADS) * VEC);
    }
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const int col = span.vector_col(first + i * THREADS);
      if (first + i * THREADS < end) store(x + col, gradient.at(unpack(values[i]), col));
    }
  }
}

KERNEL_FOR(1024 / THREADS) cross_entropy_in_place(
    T* logits, const i64* labels, const float* weights, const float* weight_sum, const float* dlosses,
    float* out, i64 stride, i64 out_stride, i64 ignore_index, int cols, float smoothing, float cap) {
  const int lane = threadIdx.x;
  const i64 row = gridDim.x - 1 - blockIdx.x;  // The product's last rows are still in L2.
  const Target target(labels[row], ignore_index, cols, smoothing, weights, weight_sum, cap);
  target.check(labels[row], cols);
  T* x = logits + row * stride;
  const RowSpan span(x, cols);
  const T* body = x + span.head;
  T* stash = dynamic_shared<T>();
  const int stashed = smaller(span.vectors, STASH * THREADS);
  const float dloss = dlosses ? dlosses[row] : 1.0f;
  const float labelled = lane == 0 && target.col >= 0 ? target.logit(to_float(x[target.col])) : 0.0f;

  Statistics seen;
  if (!target.ignored) {
    for (int v = lane; v < stashed; v += THREADS) copy_async<VEC>(stash + v * VEC, body + v * VEC);
    commit_copies();
    seen.add_vectors<THREADS>(body, span, stashed + lane, span.vectors, target);
    if (lane < span.edges) seen.add_edge(x, span.edge_col(lane), target);
    wait_copies<0>();
    seen.add_vectors<THREADS>(stash, span, lane, stashed, target);
  }
  RowReducer<THREADS> reducer;
  seen.merge(reducer);  // Its barrier also puts the read of `labelled` before every write.
  if (lane == 0) out[row] = seen.loss(labelled, target), out[out_stride + row] = target.share;
  if constexpr (ENTROPY) {
    if (lane == 0) {
      out[2 * out_stride + row] = target.ignored ? 0.0f : seen.entropy();
      out[3 * out_stride + row] = target.col >= 0 && labelled >= seen.maximum;
    }
  }
  if constexpr (SQUARES) {
    if (lane == 0) {
      out[4 * out_stride + row] = seen.total / cols;
      out[5 * out_stride + row] = target.ignored ? 0.0f : seen.log_sum_of_squares();
    }
  }
  if constexpr (!GRADIENT) return;

  const Gradient gradient(target, seen.maximum, seen.log_sum(), dloss);
  overwrite(x, body, span, stashed, span.vectors, gradient);
  overwrite(x, stash, span, 0, stashed, gradient);
  if (lane < span.edges) {
    const int edge = span.edge_col(lane);
    store(x + edge, gradient.at(load<1>(x + edge), edge));
  }
}
