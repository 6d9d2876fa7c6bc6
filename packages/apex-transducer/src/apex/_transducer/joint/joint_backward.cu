// The joint's gradients: df sums m * dh over the steps, and dg sums it over the frames.
//
// Traffic   One read of dh serves both sums. A tile of frames leaves its part of dg in `parts`.
// Mapping   A block takes a tile of GROUPS * FRAMES frames and LANES vectors of columns, and walks
//           through the steps. df stays in registers, and each step's sum crosses shared memory.
// Numerics  fp32 sums in a fixed order.
// Requires  As forward. `parts` is [batch, tiles, max_steps, width].

#include "../include/utterance.cuh"

KERNEL_FOR(BLOCKS) joint_backward(
    const T* __restrict__ dh, const u8* __restrict__ kept, const i64* f_len, const i64* g_len, const i64* ends,
    T* __restrict__ df, float* __restrict__ parts, i64 rows, int batch, int max_frames, int max_steps,
    int vectors, float scale) {
  constexpr int GROUPS = THREADS / LANES, COLS = LANES * VEC;
  __shared__ __align__(16) float exchange[2][GROUPS][COLS];
  const u32 slices = ceil_div(vectors, LANES), tiles = ceil_div(max_frames, GROUPS * FRAMES);
  const int slice = blockIdx.x % slices, lane = threadIdx.x % LANES, group = threadIdx.x / LANES;
  const int tile = blockIdx.x / slices % tiles, b = blockIdx.x / slices / tiles;
  const int vector = slice * LANES + lane, width = vectors * VEC, start = tile * GROUPS * FRAMES + group;
  const Utterance own(b, f_len[b], g_len[b], ends, rows, batch, max_frames, max_steps);
  const int steps = tile * GROUPS * FRAMES < own.frames ? own.steps : 0;
  const int frames = vector < vectors ? own.frames : 0;
  const i64 jump = i64(GROUPS) * own.pitch * vectors;
  i64 place = own.row(start, 0) * vectors + vector;
  float* part = parts + (i64(b) * tiles + tile) * max_steps * width + slice * COLS;

  struct Step { Packed<T, VEC> values[FRAMES]; u32 bits[FRAMES]; } next = {};
  const auto fetch = [&](int u) {
    UNROLL for (int k = 0; k < FRAMES; ++k) {
      const bool inside = u < steps && start + k * GROUPS < frames;
      if (inside) next.values[k] = load_packed<VEC>(dh + (place + k * jump) * VEC);
      if (inside && MASKED) next.bits[k] = kept[place + k * jump];
    }
    place += vectors;
  };

  Floats<VEC> over_steps[FRAMES] = {};
  fetch(0);
  for (int u = 0; u < steps; ++u, part += width) {
    const Step step = next;
    fetch(u + 1);  // Memory stays busy during the sums and the barrier.
    Floats<VEC> over_frames = {};
    UNROLL for (int k = 0; k < FRAMES; ++k) {
      UNROLL for (int i = 0; i < VEC; ++i) {
        const float value = step.values[k][i];
        if (!MASKED || step.bits[k] >> i & 1) over_steps[k][i] += value, over_frames[i] += value;
      }
    }
    store(&exchange[u % 2][group][lane * VEC], over_frames);
    __syncthreads();
    for (int col = threadIdx.x; col < COLS && slice * COLS + col < width; col += THREADS) {
      float sum = 0.0f;
      UNROLL for (int other = 0; other < GROUPS; ++other) sum += exchange[u % 2][other][col];
      part[col] = sum;
    }
  }

  UNROLL for (int k = 0; k < FRAMES; ++k) {
    const int t = start + k * GROUPS;
    UNROLL for (int i = 0; i < VEC; ++i) over_steps[k][i] *= scale;
    if (t < max_frames && vector < vectors) store(df + (i64(b) * max_frames + t) * width + vector * VEC, over_steps[k]);
  }
}
