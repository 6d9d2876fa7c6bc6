// target = source * *scale, in fp32. PyTorch would round the scale to the source's dtype first.
//
// Requires  Both are contiguous from a 16-byte boundary. They may be the same memory.

constexpr int VEC = 8;

KERNEL scale_gradient(const SOURCE* source, TARGET* target, const float* scale, i64 count) {
  const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC;
  const float factor = *scale;
  if (first + VEC <= count) {
    Floats<VEC> values = load<VEC>(source + first);
    UNROLL for (int i = 0; i < VEC; ++i) values[i] *= factor;
    store(target + first, values);
  } else {
    for (i64 i = first; i < count; ++i) target[i] = from_float<TARGET>(to_float(source[i]) * factor);
  }
}
