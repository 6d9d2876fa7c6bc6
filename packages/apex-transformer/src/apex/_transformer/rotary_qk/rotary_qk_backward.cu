// The gradients of normed and rotated queries and keys. With g the gradient after the norm, and
// n = x * rstd:   dx = rstd * (g * gain - n * mean(g * gain * n)),   dweight = sum(g * n).
//
// Traffic   One read of x and of dy, and one write of dx. rstd is computed again.
// Mapping   Each block walks through its share of the queries or of the keys, and leaves its sums
//           for dweight in its column of partials[CHANNELS][blocks], in a fixed order.

#include "rotary_qk.cuh"

KERNEL_FOR(RESIDENT) rotary_qk_backward(
    const T* __restrict__ dq_out, const T* __restrict__ dk_out, const T* __restrict__ q, const T* __restrict__ k,
    T* __restrict__ dq, T* __restrict__ dk, const TABLE* __restrict__ cos, const TABLE* __restrict__ sin,
    const WEIGHT* __restrict__ q_weight, const WEIGHT* __restrict__ k_weight, float* __restrict__ partials,
    Strides dq_strides, Strides dk_strides, Strides q_strides, Strides k_strides, u32 q_heads, u32 k_heads,
    u32 tokens, u32 positions, u32 q_blocks, RowStrides rows, float eps, float offset) {
  const bool is_q = blockIdx.x < q_blocks;
  const u32 heads = is_q ? q_heads : k_heads, step = is_q ? q_blocks : gridDim.x - q_blocks;
  const u32 end = ceil_div<u32>(tokens * ceil_div<u32>(heads, HEADS), GROUPS_OF_BLOCK);
  Held<WEIGHT, X_GAP> weight[SLOTS];
  UNROLL for (int s = 0; s < SLOTS; ++s) read(weight[s], is_q ? q_weight : k_weight, Place(s));

  Values dweight[SLOTS] = {};
  for (u32 block = is_q ? blockIdx.x : blockIdx.x - q_blocks; block < end; block += step) {
    const Group group(block, heads, tokens, positions);
    Held<T, X_GAP> x[HEADS][SLOTS];
    Held<T, Y_GAP> dy[HEADS][SLOTS];
    Turn turn[SLOTS];
    UNROLL for (int s = 0; s < SLOTS; ++s) {
      UNROLL for (int i = 0; i < HEADS; ++i) {
        read(x[i][s], (is_q ? q : k) + group.in(either(is_q, q_strides, k_strides), i), Place(s), group.has(i));
        read(dy[i][s], (is_q ? dq_out : dk_out) + group.in(either(is_q, dq_strides, dk_strides), i), Place(s), group.has(i));
      }
      turn[s].read(cos, sin, group.row(rows), Place(s), group.exists);
    }
    UNROLL for (int i = 0; i < HEADS; ++i) {
      Values g[SLOTS];
      Floats<2> sums{};
      UNROLL for (int s = 0; s < SLOTS; ++s) {
        g[s] = turn[s].of<true>(dy[i][s], Place(s));
        UNROLL for (int j = 0; j < 2 * VEC; ++j) {
          sums[0] += x[i][s][j] * x[i][s][j];
          sums[1] += g[s][j] * (offset + weight[s][j]) * x[i][s][j];
        }
      }
      sums = lane_reduce<LANES>(sums, Sum());
      if (!group.has(i)) continue;
      const float rstd = rsqrtf(sums[0] * (1.0f / CHANNELS) + eps), mean = sums[1] * rstd * (1.0f / CHANNELS);
      UNROLL for (int s = 0; s < SLOTS; ++s) {
        UNROLL for (int j = 0; j < 2 * VEC; ++j) {
          const float n = x[i][s][j] * rstd;
          dweight[s][j] += g[s][j] * n;
          g[s][j] = rstd * (g[s][j] * (offset + weight[s][j]) - n * mean);
        }
        write<X_GAP>((is_q ? dq : dk) + group.out(i), Place(s), g[s]);
      }
    }
  }
  if (!partials) return;

  __shared__ float of_warp[THREADS / WARP][CHANNELS];
  UNROLL for (int s = 0; s < SLOTS; ++s) {
    const Place place(s);
    UNROLL for (int j = 0; j < 2 * VEC; ++j) {
      float sum = dweight[s][j];
      UNROLL for (int distance = LANES; distance < WARP; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
      if (threadIdx.x % WARP < LANES && (j < VEC ? place.present : place.paired)) {
        of_warp[threadIdx.x / WARP][place.channel<X_GAP>(j)] = sum;
      }
    }
  }
  __syncthreads();
  for (int channel = threadIdx.x; channel < CHANNELS; channel += THREADS) {
    float sum = 0.0f;
    UNROLL for (int warp = 0; warp < THREADS / WARP; ++warp) sum += of_warp[warp][channel];
    partials[i64(channel) * gridDim.x + blockIdx.x] = sum;
  }
}
