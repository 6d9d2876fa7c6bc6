// The narrow formats of weights and moments. `narrow.py` describes them, and is their twin.

#include "row_reduce.cuh"

constexpr int GROUP = 32;  // So many 8-bit moments share a word of scales.

// Adds the 16 bits of `noise` to those that bf16 drops, and cuts them off.
INLINE float round_to_bf16(float x, u32 noise) {
  return is_finite(x) ? __uint_as_float((__float_as_uint(x) + noise) & 0xffff0000u) : x;
}

// A weight that was zeroed from outside, with a negative remainder, would wrap around to NaN.
template <int BITS> INLINE float join_weight(float weight, int remainder) {
  const float x = __uint_as_float(__float_as_uint(weight) + u32(remainder) * (1u << (16 - BITS)));
  return x == x ? x : weight;
}

// Returns the remainder, in its low BITS bits. `noise` is added to the bits below those.
template <int BITS> INLINE int split_weight(float& weight, u32 noise) {
  // The GPU's own NaN has all its bits set, and would carry into the sign.
  const u32 bits = (weight == weight ? __float_as_uint(weight) : 0x7fc00000u) + noise;
  weight = __uint_as_float((bits + 0x8000u) & 0xffff0000u);
  return bits >> (16 - BITS);
}

// The three fields of a group's word.
struct Scales {
  u32 base, shift;
  float unit;

  static INLINE Scales of(u32 word) {
    return {word & 0xfff00000u, 16 + (word >> 16 & 15), __uint_as_float(word << 16)};
  }
  INLINE u32 word() const { return base | (shift - 16) << 16 | __float_as_uint(unit) >> 16; }
  INLINE float second(u32 code) const { return __uint_as_float(base + code * (1u << shift)); }
};

// `m` and `v` come as the bits of VEC codes, and leave as moments.
INLINE void decode_moments(float* m, float* v, u32 word) {
  const Scales scales = Scales::of(word);
  UNROLL for (int i = 0; i < VEC; ++i) {
    v[i] = scales.second(__float_as_uint(v[i]));
    m[i] = float(__float_as_int(m[i])) * scales.unit * fast_sqrt_normal(v[i]);
  }
}

// The reverse, which returns the word. All lanes of the warp must call it.
INLINE u32 encode_moments(float* m, float* v, const u32* noise) {
  Floats<2> bounds = {{v[0], -v[0]}};
  UNROLL for (int i = 1; i < VEC; ++i) bounds = Max()(bounds, Floats<2>{{v[i], -v[i]}});
  bounds = lane_reduce<GROUP / VEC>(bounds, Max());
  const float most = fminf(fmaxf(bounds[0], 0x1p-126f), 0x1p127f);
  const int top = __float_as_int(most), bottom = __float_as_int(fminf(fmaxf(-bounds[1], 0x1p-126f), most));
  Scales scales = {larger(bottom, top - (254 << 20)) & 0xfff00000u, 16, 0.0f};
  UNROLL for (int shift = 16; shift < 20; ++shift) scales.shift += top - scales.base > 255u << shift;

  Floats<1> largest = {};
  UNROLL for (int i = 0; i < VEC; ++i) {
    const u32 bits = __float_as_uint(fminf(fmaxf(v[i], __uint_as_float(scales.base)), most));
    const u32 code = (bits - scales.base + (noise[i] >> (32 - scales.shift))) >> scales.shift;
    v[i] = __uint_as_float(code);
    m[i] *= fast_rsqrt(scales.second(code));
    largest[0] = fmaxf(largest[0], fabsf(m[i]));
  }
  largest = lane_reduce<GROUP / VEC>(largest, Max());
  scales.unit = round_to_bf16(fmaxf(largest[0] * (1.0f / 127), 0x1p-100f), 0xffff);
  const float factor = 256.0f * fast_reciprocal(scales.unit);
  UNROLL for (int i = 0; i < VEC; ++i) {
    m[i] = __int_as_float((int(rintf(m[i] * factor)) + int(noise[i] & 255)) >> 8);
  }
  return scales.word();
}
