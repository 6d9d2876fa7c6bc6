// For each token, the sum of the rows that its uses have: those from its first use to the next token's.
//
// Traffic   One read of each row, and one write of each sum.
// Mapping   One block for each token. A thread adds up N adjacent values, in the order of `uses`.
// Requires  Both matrices are contiguous, and N divides their width.

KERNEL sum_uses(const T* rows, const i64* uses, const i64* first_uses, T* sums, i64 count, int width) {
  const i64 token = blockIdx.x, start = first_uses[token];
  const i64 end = token + 1 < gridDim.x ? first_uses[token + 1] : count;
  for (int col = threadIdx.x * N; col < width; col += THREADS * N) {
    Floats<N> sum = {};
    for (i64 use = start; use < end; ++use) {
      const Floats<N> row = load<N>(rows + uses[use] * width + col);
      UNROLL for (int i = 0; i < N; ++i) sum[i] += row[i];
    }
    store(sums + token * width + col, sum);
  }
}
