// Rotary embedding of queries and keys. With NORMED, each head first becomes
// x * rsqrt(mean(x^2) + eps) * (offset + weight). Without, `transpose` gives the gradient.
//
// Traffic   One read and one write of each. The tables and weights come from the caches.

#include "rotary_qk.cuh"

KERNEL rotary_qk_forward(
    const T* __restrict__ q, const T* __restrict__ k, T* __restrict__ q_out, T* __restrict__ k_out,
    const TABLE* __restrict__ cos, const TABLE* __restrict__ sin, const WEIGHT* __restrict__ q_weight,
    const WEIGHT* __restrict__ k_weight, Strides q_strides, Strides k_strides, u32 q_heads, u32 k_heads,
    u32 tokens, u32 positions, u32 q_blocks, RowStrides rows, float eps, float offset, int transpose) {
  const bool is_q = blockIdx.x < q_blocks;
  const Group group(is_q ? blockIdx.x : blockIdx.x - q_blocks, is_q ? q_heads : k_heads, tokens, positions);
  const Strides strides = either(is_q, q_strides, k_strides);

  Held<T, X_GAP> x[HEADS][SLOTS];
  Held<WEIGHT, X_GAP> weight[SLOTS];
  Turn turn[SLOTS];
  UNROLL for (int s = 0; s < SLOTS; ++s) {
    UNROLL for (int i = 0; i < HEADS; ++i) read(x[i][s], (is_q ? q : k) + group.in(strides, i), Place(s), group.has(i));
    turn[s].read(cos, sin, group.row(rows), Place(s), group.exists);
    if constexpr (NORMED) read(weight[s], is_q ? q_weight : k_weight, Place(s));
  }

  Floats<HEADS> squares{};
  if constexpr (NORMED) {
    UNROLL for (int i = 0; i < HEADS; ++i) {
      UNROLL for (int s = 0; s < SLOTS; ++s) {
        UNROLL for (int j = 0; j < 2 * VEC; ++j) squares[i] += x[i][s][j] * x[i][s][j];
      }
    }
    squares = lane_reduce<LANES>(squares, Sum());
  }
  UNROLL for (int i = 0; i < HEADS; ++i) {
    if (!group.has(i)) continue;
    UNROLL for (int s = 0; s < SLOTS; ++s) {
      Values y;
      if constexpr (NORMED) {
        const float rstd = rsqrtf(squares[i] * (1.0f / CHANNELS) + eps);
        UNROLL for (int j = 0; j < 2 * VEC; ++j) y[j] = x[i][s][j] * rstd * (offset + weight[s][j]);
        y = turn[s].of<false>(y, Place(s));
      } else {
        y = transpose ? turn[s].of<true>(x[i][s], Place(s)) : turn[s].of<false>(x[i][s], Place(s));
      }
      write<Y_GAP>((is_q ? q_out : k_out) + group.out(i), Place(s), y);
    }
  }
}
