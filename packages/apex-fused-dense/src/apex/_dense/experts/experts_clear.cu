// Zeroes the weight gradient of each expert that has no rows. The blocks of the others end at once.
//
// Requires  Each expert has `vectors` vectors of 16 bytes.

KERNEL experts_clear(float* gradients, const int* ends, i64 vectors) {
  const int expert = blockIdx.y;
  if (ends[expert] > (expert ? ends[expert - 1] : 0)) return;
  for (i64 at = blockIdx.x * THREADS + threadIdx.x; at < vectors; at += gridDim.x * THREADS) {
    store(gradients + (expert * vectors + at) * 4, Floats<4>{});
  }
}
