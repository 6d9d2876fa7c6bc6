// Adds up the parts of dg that joint_backward left, one for each tile of frames that has cells.

#include "../include/utterance.cuh"

KERNEL joint_add_parts(
    const float* __restrict__ parts, const i64* f_len, const i64* g_len, const i64* ends, T* __restrict__ dg,
    i64 rows, int batch, int max_frames, int max_steps, int vectors, int tile_frames, float scale) {
  const int b = blockIdx.x / max_steps, u = blockIdx.x % max_steps, tiles = ceil_div(max_frames, tile_frames);
  const Utterance own(b, f_len[b], g_len[b], ends, rows, batch, max_frames, max_steps);
  const int used = u < own.steps ? ceil_div(own.frames, tile_frames) : 0;
  for (int vector = threadIdx.x; vector < vectors; vector += THREADS) {
    Floats<VEC> sums = {};
    for (int tile = 0; tile < used; ++tile) {
      const Floats<VEC> part = load<VEC>(parts + (((i64(b) * tiles + tile) * max_steps + u) * vectors + vector) * VEC);
      UNROLL for (int i = 0; i < VEC; ++i) sums[i] += part[i];
    }
    UNROLL for (int i = 0; i < VEC; ++i) sums[i] *= scale;
    store(dg + (i64(blockIdx.x) * vectors + vector) * VEC, sums);
  }
}
