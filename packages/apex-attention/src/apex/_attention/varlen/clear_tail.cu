// Zeroes the rows of x from *end on, which lie in no sequence. Usually there are none.
//
// Requires  x is contiguous, and `row` counts pairs of bytes.

KERNEL clear_tail(unsigned short* x, const int* end, i64 rows, i64 row) {
  const i64 step = i64(gridDim.x) * THREADS;
  for (i64 at = *end * row + i64(blockIdx.x) * THREADS + threadIdx.x; at < rows * row; at += step) x[at] = 0;
}
