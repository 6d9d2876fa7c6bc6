// Conversions between fp32 and the storage types, singly and in packed pairs. Narrowing rounds to
// nearest even and keeps infinities and NaNs.

INLINE float to_float(float x) { return x; }
INLINE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE float to_float(f16 x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
#else
  return __builtin_bit_cast(_Float16, x.bits);
#endif
}

template <class T> INLINE T from_float(float x);
template <> INLINE float from_float<float>(float x) { return x; }
template <> INLINE f16 from_float<f16>(float x) {
  f16 result;
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
  result.bits = __builtin_bit_cast(u16, _Float16(x));
#endif
  return result;
}
template <> INLINE bf16 from_float<bf16>(float x) {
  bf16 result;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
  const u32 bits = __float_as_uint(x);
  result.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return result;
}

// Two 16-bit values in one register, `low` first in memory.
template <class T> INLINE u32 pack_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 word;
  if constexpr (Same<T, bf16>::value) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
#else
  return u32(from_float<T>(low).bits) | u32(from_float<T>(high).bits) << 16;
#endif
}

template <class T> INLINE float unpack_pair(u32 word, bool high) {
  if constexpr (Same<T, bf16>::value) {
    return __uint_as_float(high ? word & 0xffff0000u : word << 16);
  } else {
    return to_float(T{u16(high ? word >> 16 : word)});
  }
}
