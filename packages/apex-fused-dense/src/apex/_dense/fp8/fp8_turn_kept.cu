// Turns a kept weight anew, as in turn.cuh, where its copy does not serve.
//
// Forward does so if fp8_rows.cu has found the copy stale, and notes in `seen` what it has left there.
// BACKWARD does so if another call has changed the copy since, and leaves it stale for the next.
//
// Mapping   Mostly there is nothing to do, so the blocks are few and loop over the tiles. The last to
//           finish updates the state.

#include "common_scale.cuh"
#include "turn.cuh"

struct State { u32 is_stale, finished, version; };
struct Seen { float scale; u32 version; };

KERNEL_FOR(512 / THREADS) fp8_turn_kept(SOURCE_ARRAYS, const float* own, u8* bytes, float* scales, State* state, Seen* seen,
                                        SOURCE_NUMBERS, int rows, int cols, u32 strips, u32 tiles) {
  if (BACKWARD ? seen->version == state->version : !state->is_stale) {
    if (!BACKWARD && blockIdx.x == 0 && threadIdx.x == 0) *seen = {scales[0], state->version};
    return;
  }
  const Source<SOURCE> source(SOURCE_ARGUMENTS);
  const float shared = BACKWARD ? seen->scale : common_scale(own, nullptr, rows);
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    turn_tile(source, tile, own, nullptr, shared, bytes, scales, cols, rows, rows, cols, strips);
  }
  __syncthreads();
  if (threadIdx.x == 0 && atomicInc(&state->finished, gridDim.x - 1) == gridDim.x - 1) {
    state->is_stale = BACKWARD, ++state->version;
    if (!BACKWARD) *seen = {shared, state->version};
  }
}
