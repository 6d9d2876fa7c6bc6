// target = source * *scale, in fp32. PyTorch would round the scale to the source's dtype first.
//
// Traffic   None, if both are the same memory and the scale is 1. A block takes ROUNDS vectors for
//           each thread, so that there are few blocks to start in that case.
// Requires  Both are contiguous from a 16-byte boundary.

constexpr int VEC = 8;

// Zero stays zero. A sum over no targets that is divided by their number has an infinite scale.
INLINE float scaled(float value, float factor) { return value == 0.0f ? 0.0f : value * factor; }

KERNEL scale_gradient(const SOURCE* source, TARGET* target, const float* scale, i64 count) {
  const float factor = *scale;
  if (factor == 1.0f && static_cast<const void*>(source) == target) return;
  for (int round = 0; round < ROUNDS; ++round) {
    const i64 first = ((i64(blockIdx.x) * ROUNDS + round) * THREADS + threadIdx.x) * VEC;
    if (first + VEC <= count) {
      Floats<VEC> values = load<VEC>(source + first);
      UNROLL for (int i = 0; i < VEC; ++i) values[i] = scaled(values[i], factor);
      store(target + first, values);
    } else {
      for (i64 i = first; i < count; ++i) target[i] = from_float<TARGET>(scaled(to_float(source[i]), factor));
    }
  }
}
