// What every update rule shares: gradient scaling, skipping, master weights and rounding.
//
// List 0 holds gradients and list 1 weights; the rule's state follows. With MODEL, the weights are
// masters, and the last list is the model's 16-bit copy of them. With REMAINDER, the last list has
// so many more bits of each bf16 weight. With STATE_BITS of 16, bf16 state is rounded
// stochastically; with 8, lists 2 to 4 are Adam's moments and their scales. A rule sees none of it.

#include "controls.cuh"

#define ARGUMENTS Controls(CONTROL_ARGUMENTS), TILE_ARGUMENTS

// A bijection of 32-bit words in which every input bit reaches every output bit.
INLINE u32 scramble(u32 x) {
  x = (x ^ x >> 16) * 0x21f0aaadu;
  x = (x ^ x >> 15) * 0x735a2d97u;
  return x ^ x >> 15;
}

struct Update : Controls, Tile {
  template <class... Table>
  INLINE Update(const Controls& controls, const Table&... table) : Controls(controls), Tile(table...) {
    UNROLL for (int i = 0; i < ITEMS; ++i) {
      at[0][i] *= scale;
      if constexpr (MODEL && (READS >> (LISTS - 1) & 1)) {
        // A model weight that is not its master, rounded, was set from outside, and wins.
        const float model = at[LISTS - 1][i];
        if (to_float(from_float<Element<MODEL ? LISTS - 1 : 1>>(at[1][i])) != model) at[1][i] = model;
      }
      if constexpr (REMAINDER > 0) {
        at[1][i] = join_weight<REMAINDER>(at[1][i], __float_as_int(at[LISTS - 1][i]));
      }
    }
    if constexpr (STATE_BITS == 8) {
      UNROLL for (int run = 0; run < ITEMS; run += VEC) {
        decode_moments(at[2] + run, at[3] + run, __float_as_uint(at[4][run]));
      }
    }
  }

  INLINE float gradient(int i) const { return at[0][i] * clip; }

  INLINE void finish() {
    if (skip) return;
    if constexpr (STATE_BITS < 32) round_state();
    const u32 key = key_of(seed);
    UNROLL for (int i = 0; i < ITEMS; ++i) {
      const u32 noise = scramble((u32(start) + offset(i)) * GOLDEN + key);
      if constexpr (REMAINDER > 0) {
        const u32 rounding = REMAINDER == 16 ? 0 : STOCHASTIC ? noise >> 24 : 0x80;
        at[LISTS - 1][i] = __int_as_float(split_weight<REMAINDER>(at[1][i], rounding));
      } else if constexpr (STOCHASTIC) {
        at[1][i] = round_to_bf16(at[1][i], noise >> 16);
      } else if constexpr (MODEL) {
        at[LISTS - 1][i] = at[1][i];
      }
    }
    write_back();
  }

 private:
  // `rounding.py` draws the same noise.
  static constexpr u32 GOLDEN = 0x61c88647u;

  INLINE u32 key_of(u32 stream) const {
    return scramble(scramble(scramble(stream) + step) + index) + u32(start >> 32);
  }

  INLINE void round_state() {
    const u32 key = key_of(~seed);
    UNROLL for (int run = 0; run < ITEMS; run += VEC) {
      u32 noise[VEC];
      UNROLL for (int i = 0; i < VEC; ++i) {
        noise[i] = i % 4 ? noise[i - 1] + GOLDEN : scramble((u32(start) + offset(run + i)) * GOLDEN + key);
      }
      if constexpr (STATE_BITS == 8) {
        at[4][run] = __uint_as_float(encode_moments(at[2] + run, at[3] + run, noise));
      } else {
        UNROLL for (int i = 0; i < VEC; ++i) {
          if constexpr (Same<T2, bf16>::value) at[2][run + i] = round_to_bf16(at[2][run + i], noise[i] & 0xffff);
          if constexpr (Same<T3, bf16>::value && LISTS - MODEL > 3) {
            at[3][run + i] = round_to_bf16(at[3][run + i], noise[i] >> 16);
          }
        }
      }
    }
  }
};
