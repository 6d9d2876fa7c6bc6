// What every update rule shares: gradient scaling, skipping, master weights and rounding.
//
// List 0 holds gradients and list 1 weights; the rule's state follows. With MODEL, the weights are
// masters, and the last list is the model's 16-bit copy of them.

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
        if (to_float(from_float<Element<LISTS - 1>>(at[1][i])) != model) at[1][i] = model;
      }
    }
  }

  INLINE float gradient(int i) const { return at[0][i] * clip; }

  INLINE void finish() {
    if (skip) return;
    if constexpr (STOCHASTIC) round_stochastically();
    if constexpr (MODEL) {
      UNROLL for (int i = 0; i < ITEMS; ++i) at[LISTS - 1][i] = at[1][i];
    }
    write_back();
  }

 private:
  // Adds noise to the 16 bits that bf16 drops. `rounding.py` draws the same noise.
  INLINE void round_stochastically() {
    const u32 key = scramble(scramble(scramble(seed) + step) + index) + u32(start >> 32);
    UNROLL for (int i = 0; i < ITEMS; ++i) {
      const u32 noise = scramble((u32(start) + offset(i)) * 0x61c88647u + key) >> 16;
      const u32 bits = (__float_as_uint(at[1][i]) + noise) & 0xffff0000u;
      if (is_finite(at[1][i])) at[1][i] = __uint_as_float(bits);
    }
  }
};
