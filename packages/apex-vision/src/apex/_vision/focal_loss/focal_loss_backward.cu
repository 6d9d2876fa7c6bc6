// The gradient of the focal loss, with one read of the logits and one write:
//
//   term'(z) = q^gamma * (gamma * (1 - q) * (softplus(z) - tau * z) + q - tau)

#include "focal_loss.cuh"

KERNEL_FOR(6) focal_loss_backward(
    const float* dloss, const T* __restrict__ x, const i64* __restrict__ labels, const float* positives,
    T* __restrict__ dx, i64 size, int cols, int classes, float alpha, float gamma, float tau) {
  const float scale = *dloss / divisor(positives);
  for_each_vector(x, labels, size, cols, classes, [&](i64 place, int count, const Floats<VEC>& values, const Roles& roles) {
    const Floats<VEC> slopes = roles.apply(values, (1.0f - alpha) * scale, -alpha * scale, [&](float z) {
      const Term term(z, gamma, tau);
      const float greater = fast_reciprocal(1.0f + term.e), lesser = term.e * greater;
      const float q = z > 0.0f ? greater : lesser, rest = z > 0.0f ? lesser : greater;
      return term.focus * fmaf(gamma * rest, term.entropy, q - tau);
    });
    if (count == VEC) return store(dx + place, slopes);
    UNROLL for (int i = 0; i < VEC; ++i) {
      if (i < count) dx[place + i] = from_float<T>(slopes[i]);
    }
  });
}
