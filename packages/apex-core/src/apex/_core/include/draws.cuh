// Dropout's random numbers, as in draws.py. A hash of a place and a seed starts a congruential
// generator, which gives a draw to each of up to eight elements there.

INLINE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

INLINE u32 first_draw(u64 place, u32 low_seed, u32 high_seed) {
  return mix(mix(u32(place) + low_seed) ^ (u32(place >> 32) + high_seed));
}

INLINE constexpr u32 next_draw(u32 draw) { return draw * 0x915f77f5u; }
