// Rounds a matrix to e4m3, with a scale for each row.
//
// Traffic   One read of the source, and one write of a byte for each element.
// Mapping   A block holds one row in registers, BATCH vectors in each thread. The last rows come first,
//           since whatever wrote the source left those in L2.
// Requires  A contiguous source, and `cols` a multiple of 8 that the block covers.

#include "row_reduce.cuh"
#include "sources.cuh"

KERNEL fp8_rows(SOURCE_ARRAYS, u8* bytes, float* scales, SOURCE_NUMBERS, int cols) {
  const Source<SOURCE> source(SOURCE_ARGUMENTS);
  const i64 row = gridDim.x - 1 - blockIdx.x;
  Source<SOURCE>::Fetched fetched[BATCH];
  // Past the end, a thread reads the last vector again. Without a branch, all loads start at once.
  UNROLL for (int k = 0; k < BATCH; ++k) {
    fetched[k] = source.fetch(row * cols + smaller<int>((k * THREADS + threadIdx.x) * 8, cols - 8));
  }
  Packed<T, 8> values[BATCH];
  Largest<T> largest;
  UNROLL for (int k = 0; k < BATCH; ++k) largest.see(values[k] = source.values(fetched[k]));
  const float scale = scale_for(RowReducer<THREADS>().max(largest.exponent()));
  if (threadIdx.x == 0) scales[row] = scale;
  UNROLL for (int k = 0; k < BATCH; ++k) {
    const int col = (k * THREADS + threadIdx.x) * 8;
    if (col < cols) store_rounded(bytes + row * cols + col, values[k], scale);
  }
}
