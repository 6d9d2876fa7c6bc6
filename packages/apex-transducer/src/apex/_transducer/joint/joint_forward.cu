// The joint: h[b, t, u] = (f[b, t] + g[b, u]) * m * scale, and -1 in the padding.
//
// Traffic   One write of h, and of one bit of m for each element. f and g come from the caches.
// Mapping   A block takes FRAMES frames and LANES vectors of columns. Its threads hold those of f,
//           and its groups of LANES threads take turns with the steps.
// Requires  Contiguous tensors. VEC divides the width. `kept` has a byte for each vector, or is null.

#include "../include/utterance.cuh"
#include "draws.cuh"

KERNEL joint_forward(
    const T* __restrict__ f, const T* __restrict__ g, const i64* f_len, const i64* g_len, const i64* ends,
    const i64* seed, T* __restrict__ h, u8* __restrict__ kept, i64 rows, int batch, int max_frames,
    int max_steps, int vectors, u32 threshold, float scale) {
  constexpr int GROUPS = THREADS / LANES;
  const u32 slices = ceil_div(vectors, LANES), tiles = ceil_div(max_frames, FRAMES);
  const int vector = blockIdx.x % slices * LANES + threadIdx.x % LANES, group = threadIdx.x / LANES;
  const int tile = blockIdx.x / slices % tiles, b = blockIdx.x / slices / tiles, start = tile * FRAMES;
  if (vector >= vectors) return;
  const Utterance own(b, f_len[b], g_len[b], ends, rows, batch, max_frames, max_steps);
  const auto put = [&](i64 row, const Floats<VEC>& values, u32 bits) {
    store(h + (row * vectors + vector) * VEC, values);
    if ((RELU || DROPOUT) && kept) kept[row * vectors + vector] = bits;
  };
  const u32 low_seed = DROPOUT ? seed[0] : 0, high_seed = DROPOUT ? seed[1] : 0;

  Floats<VEC> frames[FRAMES];
  UNROLL for (int k = 0; k < FRAMES; ++k) {
    if (start + k < own.frames) frames[k] = load<VEC>(f + ((i64(b) * max_frames + start + k) * vectors + vector) * VEC);
  }
  for (int u = group; u < own.steps && start < own.frames; u += GROUPS) {
    const Floats<VEC> step = load<VEC>(g + ((i64(b) * max_steps + u) * vectors + vector) * VEC);
    UNROLL for (int k = 0; k < FRAMES; ++k) {
      if (start + k >= own.frames) break;
      const u64 place = own.row(start + k, u) * vectors + vector;
      u32 draw = first_draw(place, low_seed, high_seed), bits = 0;
      Floats<VEC> sums;
      UNROLL for (int i = 0; i < VEC; ++i) {
        const float sum = frames[k][i] + step[i];
        const bool keep = !(RELU && sum <= 0.0f) && (!DROPOUT || draw > threshold);
        sums[i] = !keep ? 0.0f : DROPOUT ? sum * scale : sum;
        if (keep) bits |= 1u << i;
        draw = next_draw(draw);
      }
      put(own.row(start + k, u), sums, bits);
    }
  }

  const Floats<VEC> padding = repeated<VEC>(-1.0f);
  for (i64 row = own.spare + tile * GROUPS + group; row < own.end; row += tiles * GROUPS) put(row, padding, 0);
  for (int t = start; !own.packed && t < smaller(start + FRAMES, max_frames); ++t) {
    for (int u = (t < own.frames ? own.steps : 0) + group; u < max_steps; u += GROUPS) put(own.row(t, u), padding, 0);
  }
}
