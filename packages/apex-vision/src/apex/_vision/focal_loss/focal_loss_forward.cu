// Each block's part of the focal loss. It reads the logits once, and keeps nothing for backward.

#include "focal_loss.cuh"
#include "refuse.cuh"
#include "row_reduce.cuh"

KERNEL focal_loss_forward(
    const T* __restrict__ x, const i64* __restrict__ labels, const float* positives, float* parts, i64 size,
    int cols, int classes, float alpha, float gamma, float tau) {
  float sum = 0.0f;
  for_each_vector(x, labels, size, cols, classes, [&](i64, int, const Floats<VEC>& values, const Roles& roles) {
    const Floats<VEC> terms = roles.apply(values, 1.0f - alpha, alpha, [&](float z) {
      const Term term(z, gamma, tau);
      return term.focus * term.entropy;
    });
    UNROLL for (int i = 0; i < VEC; ++i) sum += terms[i];
  });
  sum = RowReducer<THREADS>().sum(sum);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum / divisor(positives);

  // The labels of the rows that begin in this block are still in its cache.
  constexpr int ELEMENTS = ROUNDS * BATCH * THREADS * VEC;
  const i64 first = i64(blockIdx.x) * ELEMENTS, end = smaller(first + ELEMENTS, size);
  for (i64 row = first / cols + threadIdx.x; row * cols < end; row += THREADS) {
    if (labels[row] >= classes) refuse("cls_targets_at_level", labels[row], IGNORED, classes - 1);
  }
}
