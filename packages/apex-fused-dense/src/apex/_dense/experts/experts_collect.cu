// Adds up the rows of each token's `choices` pairs.
//
// Traffic   One read of the rows, one write of the tokens.
// Mapping   A thread takes one vector of one token, and has BATCH rows in flight.
// Numerics  fp32 in the order of the choices, rounded once.
// Requires  Contiguous matrices; pointers and `cols` aligned to VEC elements.

constexpr int BATCH = 4;

KERNEL experts_collect(const T* __restrict__ rows, T* __restrict__ tokens, const int* __restrict__ places, i64 count,
                       int cols, int choices) {
  const i64 at = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC;
  if (at >= count) return;
  const i64 token = at / cols, column = at - token * cols;
  Floats<VEC> sums = {};
  for (int start = 0; start < choices; start += BATCH) {
    Packed<T, VEC> batch[BATCH] = {};
    UNROLL for (int k = 0; k < BATCH; ++k) {
      const i64 row = start + k < choices ? places[token * choices + start + k] : -1;
      if (row >= 0) batch[k] = load_packed<VEC>(rows + row * cols + column);
    }
    UNROLL for (int k = 0; k < BATCH; ++k) {
      UNROLL for (int i = 0; i < VEC; ++i) sums[i] += batch[k][i];
    }
  }
  store(tokens + at, sums);
}
