// Rotary embedding of x[outer, position, inner, head, channel], or its transpose for backward.
//
// Channel i < half is paired with i + half. With a second pair of tables, the next 2 * half
// channels are rotated likewise, by `inner`. Any further channels are copied.
//
// Traffic   One read of x and one write of y. The tables come from the caches.
// Mapping   A thread takes one slot of HEADS heads of a token, so that they share its sines. A slot
//           is a vector and its partner, or one vector that is copied.
// Numerics  fp32, rounded once.
// Requires  Channels are adjacent, tables contiguous, and everything is aligned to VEC elements.

#include "refuse.cuh"

struct Turn {
  Floats<VEC> cos, sin;
};

// With ANGLES, `cos` holds the angles in radians.
INLINE Turn load_turn(const TABLE* cos, const TABLE* sin, i64 at) {
  Turn turn;
  turn.cos = load<VEC>(cos + at);
  if constexpr (!ANGLES) {
    turn.sin = load<VEC>(sin + at);
  } else {
    UNROLL for (int j = 0; j < VEC; ++j) {
      // The hardware's sine is good to 5e-7, but only within a turn. Whole turns are taken off with
      // 1 / 2pi in two parts, which keeps that accuracy up to angles of 1e7.
      constexpr float HIGH = 0.15915493667125702f, LOW = 6.4206382432985265e-9f;
      const float angle = turn.cos[j];
      const float rest = 6.283185307179586f * fmaf(angle, LOW, fmaf(angle, HIGH, -rintf(angle * HIGH)));
#ifdef __CUDA_ARCH__
      turn.cos[j] = __cosf(rest), turn.sin[j] = __sinf(rest);
#else
      turn.cos[j] = cosf(rest), turn.sin[j] = sinf(rest);
#endif
    }
  }
  return turn;
}

// A token's position in its packed sequence, or -1 if it belongs to none.
INLINE i64 packed_position(const int* starts, int sequences, i64 token) {
  if (token < starts[0] || token >= starts[sequences]) return -1;
  int low = 0, high = sequences;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    if (starts[middle] <= token) low = middle; else high = middle;
  }
  return token - starts[low];
}

// One block checks that the sequences lie in order among the tokens, and that each fits the table.
INLINE void check_starts(const int* starts, int sequences, i64 tokens, i64 table_rows) {
  for (int i = threadIdx.x; i <= sequences; i += THREADS) {
    const i64 before = i ? starts[i - 1] : 0, most = i ? smaller(before + table_rows, tokens) : tokens;
    if (0 <= before && before <= tokens) in_range("cu_seqlens, given the tokens and the table,", starts[i], before, most);
  }
}

// Returns index % size, and leaves the quotient in `index`.
INLINE u32 take(u64& index, u32 size) {
  const u64 quotient = index >> 32 ? index / size : u32(index) / size;
  const u32 remainder = u32(index) - u32(quotient) * size;
  index = quotient;
  return remainder;
}

KERNEL rotary(
    const T* __restrict__ x, T* __restrict__ y, const TABLE* __restrict__ cos, const TABLE* __restrict__ sin,
    const TABLE* __restrict__ inner_cos, const TABLE* __restrict__ inner_sin, const int* __restrict__ starts,
    Array<i64, 4> x_strides, Array<i64, 4> y_strides, u64 threads, i64 table_rows, u32 positions,
    u32 inners, u32 heads, u32 slots, int half, int sequences, int transpose) {
  if (starts && blockIdx.x == 0) check_starts(starts, sequences, positions, table_rows);
  u64 outer = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (outer >= threads) return;
  const u32 groups = ceil_div<u32>(heads, HEADS);
  const int slot = take(outer, slots) * VEC;
  const u32 head = take(outer, groups), inner = take(outer, inners), token = take(outer, positions);

  const int paired = inner_cos ? 2 * half : half;
  const bool rotated = slot < paired, second = rotated && slot >= half;
  const int channel = !rotated ? slot + paired : second ? slot + half : slot;
  x += outer * x_strides[0] + token * x_strides[1] + inner * x_strides[2] + head * x_strides[3] + channel;
  y += outer * y_strides[0] + token * y_strides[1] + inner * y_strides[2] + head * y_strides[3] + channel;
  const i64 x_step = groups * x_strides[3], y_step = groups * y_strides[3];

  Packed<T, VEC> lows[HEADS], highs[HEADS];
  UNROLL for (int i = 0; i < HEADS; ++i) {
    if (head + i * groups >= heads) continue;
    lows[i] = load_packed<VEC>(x + i * x_step);
    if (rotated) highs[i] = load_packed<VEC>(x + i * x_step + half);
  }

  const i64 position = starts ? packed_position(starts, sequences, token) : second ? inner : token;
  if (!rotated || position < 0 || (starts && position >= table_rows)) {
    UNROLL for (int i = 0; i < HEADS; ++i) {
      if (head + i * groups >= heads) continue;
      store_packed(y + i * y_step, lows[i]);
      if (rotated) store_packed(y + i * y_step + half, highs[i]);
    }
    return;
  }

  const i64 at = position * 2 * half + (second ? slot - half : slot);
  if (second) cos = inner_cos, sin = inner_sin;
  Turn low = load_turn(cos, sin, at), high = load_turn(cos, sin, at + half);
  UNROLL for (int j = 0; j < VEC; ++j) {
    const float into_low = transpose ? high.sin[j] : -low.sin[j];
    const float into_high = transpose ? -low.sin[j] : high.sin[j];
    low.sin[j] = into_low, high.sin[j] = into_high;
  }
  UNROLL for (int i = 0; i < HEADS; ++i) {
    if (head + i * groups >= heads) continue;
    Floats<VEC> new_low, new_high;
    UNROLL for (int j = 0; j < VEC; ++j) {
      new_low[j] = lows[i][j] * low.cos[j] + highs[i][j] * low.sin[j];
      new_high[j] = highs[i][j] * high.cos[j] + lows[i][j] * high.sin[j];
    }
    store(y + i * y_step, new_low);
    store(y + i * y_step + half, new_high);
  }
}
