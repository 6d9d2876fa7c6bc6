// Turns a kept weight anew, as in turn.cuh, if fp8_rows.cu has found it stale.
//
// Mapping   Mostly there is nothing to do, so the blocks are few and loop over the tiles. stale[1] counts
//           those that have finished, and the last clears the flag.

#include "common_scale.cuh"
#include "turn.cuh"

KERNEL_FOR(512 / THREADS) fp8_turn_kept(SOURCE_ARRAYS, const float* own, u8* bytes, float* scales, u32* stale, SOURCE_NUMBERS, int rows,
                                        int cols, u32 strips, u32 tiles) {
  if (!stale[0]) return;
  const Source<SOURCE> source(SOURCE_ARGUMENTS);
  const float shared = common_scale(own, nullptr, rows);
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    turn_tile(source, tile, own, nullptr, shared, bytes, scales, cols, rows, rows, cols, strips);
  }
  __syncthreads();
  if (threadIdx.x == 0 && atomicInc(stale + 1, gridDim.x - 1) == gridDim.x - 1) stale[0] = 0;
}
