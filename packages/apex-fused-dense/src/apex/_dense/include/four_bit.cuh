// Reads the format of four_bit.py. Its scales are stored as S, and a value is rounded to D and then to T.

struct Scales {
  const S* stored;
  const float *table, *outer, *offset;  // If S is a byte.
  int shift, outer_shift;

  INLINE float of(i64 element) const {
    const i64 block = element >> shift;
    if constexpr (Same<S, float>::value) {
      return stored[block];
    } else {
      return __fadd_rn(__fmul_rn(table[u32(stored[block])], outer[block >> outer_shift]), *offset);
    }
  }
};

INLINE float decode(const float* values, u32 code, float scale) {
  const float value = values[code & 15] * scale;
  return Same<D, T>::value ? value : to_float(from_float<D>(value));
}
