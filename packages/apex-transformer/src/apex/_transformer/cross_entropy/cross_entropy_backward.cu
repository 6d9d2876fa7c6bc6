// The gradient of cross entropy, which is elementwise once a row's statistics are known.
//
// Traffic   One read of the logits and one write of their gradient.
// Mapping   A row is cut into `tiles` tiles, and ROW_THREADS threads take one, BATCH vectors each.
//           Tiles start on 128-byte lines of the gradient, so that no two warps write one line.
// Requires  Elements of a row are adjacent, and the gradient is contiguous.

#include "../include/cross_entropy.cuh"

KERNEL cross_entropy_backward(
    const T* __restrict__ logits, const i64* __restrict__ labels, const float* weights,
    const float* weight_sum, const float* __restrict__ statistics, const float* __restrict__ dlosses,
    T* __restrict__ dlogits, i64 rows, i64 stride, i64 dloss_stride, i64 ignore_index, int cols,
    u32 tiles, float smoothing) {
  const int lane = threadIdx.x % ROW_THREADS, tile = blockIdx.x % tiles;
  const i64 row = i64(blockIdx.x / tiles) * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  if (row >= rows) return;
  const T* x = logits + row * stride;
  T* dx = dlogits + row * cols;
  const RowSpan span(dx, cols);
  const int first = tile * BATCH * ROW_THREADS + lane - int(reinterpret_cast<u64>(dx + span.head) / 16 % 8);
  const auto inside = [&](int i) { return u32(first + i * ROW_THREADS) < u32(span.vectors); };
  const auto col = [&](int i) { return span.vector_col(first + i * ROW_THREADS); };

  Vector values[BATCH];
  if (reinterpret_cast<u64>(x + span.head) % 16 == 0) {
    UNROLL for (int i = 0; i < BATCH; ++i) {
      if (inside(i)) values[i] = load_packed<VEC>(x + col(i));
    }
  } else {  // A view whose rows are aligned otherwise than the gradient's.
    UNROLL for (int i = 0; i < BATCH; ++i) {
      if (!inside(i)) continue;
      Floats<VEC> gathered;
      UNROLL for (int j = 0; j < VEC; ++j) gathered[j] = to_float(x[col(i) + j]);
      values[i] = pack<T>(gathered);
    }
  }

  const Floats<2> kept = load<2>(statistics + 2 * row);
  const float dloss = dlosses[row * dloss_stride];
  const Target target(labels[row], ignore_index, cols, smoothing, weights, weight_sum);
  const Gradient gradient(target, kept[0], kept[1], dloss);
  UNROLL for (int i = 0; i < BATCH; ++i) {
    if (inside(i)) store(dx + col(i), gradient.at(unpack(values[i]), col(i)));
  }
  if (tile == tiles - 1 && lane < span.edges) {
    const int edge = span.edge_col(lane);
    store(dx + edge, gradient.at(load<1>(x + edge), edge));
  }
}
