// y = x * factors[0] + factors[1], VEC elements a thread.

KERNEL scale(const T* __restrict__ x, Y* __restrict__ y, Array<float, 2> factors, i64 count) {
  const i64 at = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC;
  if (at >= count) return;
  Floats<VEC> values = load<VEC>(x + at);
  UNROLL for (int i = 0; i < VEC; ++i) values[i] = values[i] * factors[0] + factors[1];
  store(y + at, values);
}
