// Rounds a matrix to e4m3, with a scale for each row.
//
// If the results are KEPT from call to call, a row is rounded only if its `hashes` have changed, one for
// each warp, and then it sets `stale`.
//
// Traffic   One read of the source, and one write of a byte for each element.
// Mapping   A block holds one row in registers, BATCH vectors in each thread. The last rows come first,
//           since whatever wrote the source left those in L2.
// Requires  A contiguous source, and `cols` a multiple of 8 that the block covers.

#include "row_reduce.cuh"
#include "sources.cuh"

// The NH hash of a warp's values, with keys that their places give. It is odd, unlike that of a blank copy.
INLINE u64 hash_of(const Packed<T, 8> (&values)[BATCH]) {
  u64 sum = Same<T, f16>::value;
  UNROLL for (int k = 0; k < BATCH; ++k) {
    UNROLL for (int i = 0; i < Packed<T, 8>::WORDS; i += 2) {
      const u32 seed = ((k * THREADS + threadIdx.x) * 8 + i + 1) * 0x9e3779b1u, key = seed ^ seed >> 15;
      sum += u64(values[k].word[i] + key * 0x85ebca77u) * (values[k].word[i + 1] + key * 0xc2b2ae3du);
    }
  }
  UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  return (sum ^ sum >> 63) << 1 | 1;
}

KERNEL fp8_rows(SOURCE_ARRAYS, u8* bytes, float* scales, u64* hashes, u32* stale, SOURCE_NUMBERS, int cols) {
  const Source<SOURCE> source(SOURCE_ARGUMENTS);
  const i64 row = gridDim.x - 1 - blockIdx.x;
  Source<SOURCE>::Fetched fetched[BATCH];
  // Past the end, a thread reads the last vector again. Without a branch, all loads start at once.
  UNROLL for (int k = 0; k < BATCH; ++k) {
    fetched[k] = source.fetch(row * cols + smaller<int>((k * THREADS + threadIdx.x) * 8, cols - 8));
  }
  const i64 own = row * (THREADS / WARP) + threadIdx.x / WARP;
  const u64 known = KEPT ? hashes[own] : 0;
  Packed<T, 8> values[BATCH];
  UNROLL for (int k = 0; k < BATCH; ++k) values[k] = source.values(fetched[k]);
  if constexpr (KEPT) {
    const u64 hash = hash_of(values);
    if (!__syncthreads_or(hash != known)) return;
    if (threadIdx.x % WARP == 0) hashes[own] = hash;
    if (threadIdx.x == 0) *stale = 1;
  }
  Largest<T> largest;
  UNROLL for (int k = 0; k < BATCH; ++k) largest.see(values[k]);
  const float scale = scale_for(RowReducer<THREADS>().max(largest.exponent()));
  if (threadIdx.x == 0) scales[row] = scale;
  UNROLL for (int k = 0; k < BATCH; ++k) {
    const int col = (k * THREADS + threadIdx.x) * 8;
    if (col < cols) store_rounded(bytes + row * cols + col, values[k], scale);
  }
}
