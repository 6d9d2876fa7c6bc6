// Copies each token to the rows of its `choices` pairs.
//
// Traffic   One read of the tokens, one write of the rows.
// Mapping   A thread takes one vector of one token.
// Requires  Contiguous matrices; pointers and `cols` aligned to VEC elements.

KERNEL experts_spread(const T* __restrict__ tokens, T* __restrict__ rows, const int* __restrict__ places, i64 count,
                      int cols, int choices) {
  const i64 at = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC;
  if (at >= count) return;
  const i64 token = at / cols, column = at - token * cols;
  const Packed<T, VEC> values = load_packed<VEC>(tokens + at);
  _Pragma("unroll 4") for (int k = 0; k < choices; ++k) {
    const i64 row = places[token * choices + k];
    if (row >= 0) store_packed(rows + row * cols + column, values);
  }
}
