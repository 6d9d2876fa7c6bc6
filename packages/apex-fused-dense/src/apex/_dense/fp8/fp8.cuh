// FP8 numbers and their scales. plain.py has the same in PyTorch.
//
// Numerics  e4m3 has three bits after the point and reaches 448. The COARSE e5m2 has two, and reaches
//           57344. Rounding is to nearest even and saturates. Scales are powers of two, so they round nothing.

#if __CUDA_ARCH__ >= 890 && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1201
template <bool COARSE> INLINE u32 fp8_pair(float low, float high) {
  u16 pair;
  if constexpr (COARSE) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

INLINE float from_e4m3(u32 word, int byte) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(word >> byte / 2 * 16)));
  return unpack_pair<f16>(halves, byte % 2);
}
#else
template <bool COARSE> INLINE u32 to_fp8(float x) {
  constexpr u32 BITS = COARSE ? 2 : 3, LEAST = 127 - (COARSE ? 14 : 6);  // The exponent of subnormal numbers.
  const float size = fminf(fabsf(x), COARSE ? 57344.0f : 448.0f);
  const u32 exponent = larger(__float_as_uint(size) >> 23, LEAST);
  const u32 steps = u32(rintf(size * __uint_as_float((254 + BITS - exponent) << 23)));
  return (__float_as_uint(x) >> 31 << 7) | (((exponent - LEAST) << BITS) + steps);
}

template <bool COARSE> INLINE u32 fp8_pair(float low, float high) { return to_fp8<COARSE>(low) | to_fp8<COARSE>(high) << 8; }

INLINE float from_e4m3(u32 word, int byte) {
  const u32 bits = word >> 8 * byte;
  return 256.0f * to_float(f16{u16((bits & 128) << 8 | (bits & 127) << 7)});
}
#endif

template <bool COARSE = false> INLINE u32 fp8_word(float a, float b, float c, float d) {
  return fp8_pair<COARSE>(a, b) | fp8_pair<COARSE>(c, d) << 16;
}

// The inverse of a power of two. That of a NaN is of no use, and its NaN scale then marks the results.
INLINE float inverse_of(float scale) { return __uint_as_float((254u << 23) - __float_as_uint(scale)); }

// Stores eight values in e4m3, as multiples of `scale`.
template <class V> INLINE void store_rounded(u8* target, const V& v, float scale) {
  const float by = inverse_of(scale);
  const u32 low = fp8_word(v[0] * by, v[1] * by, v[2] * by, v[3] * by);
  *reinterpret_cast<u64*>(target) = u64(fp8_word(v[4] * by, v[5] * by, v[6] * by, v[7] * by)) << 32 | low;
}

// The largest exponent among some values, for which infinities and NaNs have the largest of all.
template <class V> struct Largest {
  u32 high = 0, low = 0;

  INLINE void see(const Packed<V, 8>& values) {
    UNROLL for (const u32 word : values.word) {
      high = larger(high, word & (Same<V, f16>::value ? 0x7fff0000u : 0x7f800000u));
      if constexpr (sizeof(V) == 2) low = larger(low, word & 0x7fffu);
    }
  }

  // As a number, since the reductions ignore a NaN.
  INLINE float exponent() const {
    if constexpr (sizeof(V) == 4) {
      return high >> 23;
    } else {
      return __float_as_uint(unpack_pair<V>(larger(high >> 16, low), false)) >> 23;
    }
  }
};

// What takes the largest value of a row to between 128 and 256. It is a NaN unless all are finite.
INLINE float scale_for(float exponent) {
  return exponent == 255 ? quiet_nan() : __uint_as_float(u32(larger(int(exponent) - 7, 1)) << 23);
}
