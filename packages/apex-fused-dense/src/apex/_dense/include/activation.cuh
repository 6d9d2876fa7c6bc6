// The activations and their slopes, in fp32. The codes are those of activations.py.

enum { NONE, RELU, SIGMOID, GELU_TANH, GELU_ERF, SILU, RELU_SQUARED, QUICK_GELU };

struct Point { float value, slope; };

// (1 + tanh u) / 2 is sigmoid(2u), which keeps its relative accuracy in the negative tail.
INLINE Point gelu_tanh(float z) {
  constexpr float LINEAR = 1.5957691216057308f, CUBIC = LINEAR * 0.044715f;
  const float square = fminf(z * z, 128.0f);  // Saturated by then, and infinity would make a NaN.
  const float gate = fast_reciprocal(1.0f + fast_exp2(z * (-LOG2_E * LINEAR - LOG2_E * CUBIC * square)));
  const float value = z * gate;
  return {value, gate + value * (1.0f - gate) * (LINEAR + 3.0f * CUBIC * square)};
}

// The normal distribution's tail by Abramowitz and Stegun 26.2.17, whose error of 7.5e-8 is about
// one fp32 rounding. It shares its exponential with the slope, and takes half the work of erff.
INLINE Point gelu_erf(float z) {
  const float density = 0.3989422804014327f * fast_exp2(-0.5f * LOG2_E * z * z);
  const float t = fast_reciprocal(1.0f + 0.2316419f * fabsf(z));
  const float tail = density * t *
      (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const float gate = z < 0.0f ? tail : 1.0f - tail;
  return {z * gate, gate + z * density};
}

INLINE Point silu(float z) {
  const float gate = fast_sigmoid(z), value = z * gate;
  return {value, gate + value * (1.0f - gate)};
}

INLINE Point quick_gelu(float z) {
  const float gate = fast_sigmoid(1.702f * z), value = z * gate;
  return {value, gate + 1.702f * value * (1.0f - gate)};
}

// An activation and its slope, from its input.
template <int KIND> INLINE Point curve(float z) {
  const float positive = z < 0.0f ? 0.0f : z;  // Keeps a NaN.
  if constexpr (KIND == RELU) return {positive, z <= 0.0f ? 0.0f : 1.0f};
  if constexpr (KIND == RELU_SQUARED) return {positive * positive, 2.0f * positive};
  if constexpr (KIND == QUICK_GELU) return quick_gelu(z);
  return KIND == SILU ? silu(z) : KIND == GELU_TANH ? gelu_tanh(z) : gelu_erf(z);
}
