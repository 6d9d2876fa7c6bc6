// y = x * sigmoid(beta * x); or, if BACKWARD, the gradient of x.

KERNEL swish(const T* x, const T* dy, T* out, i64 count, float beta) {
  const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (at >= count) return;
  const float value = to_float(x[at]), gate = 1 / (1 + expf(-beta * value));
  const float slope = gate + beta * value * gate * (1 - gate);
  out[at] = from_float<T>(BACKWARD ? to_float(dy[at]) * slope : value * gate);
}
