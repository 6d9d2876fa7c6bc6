// One-instruction approximations, good to about two fp32 ulps. Those marked ftz take subnormal
// numbers as zero.

#ifdef __CUDA_ARCH__
#define APPROXIMATE(name, instruction, exact)          \
  INLINE float name(float x) {                         \
    asm(instruction " %0, %1;" : "=f"(x) : "f"(x));    \
    return x;                                          \
  }
#else
#define APPROXIMATE(name, instruction, exact) \
  INLINE float name(float x) { return exact; }
#endif

APPROXIMATE(fast_exp2, "ex2.approx.ftz.f32", exp2f(x))
APPROXIMATE(fast_log2, "lg2.approx.f32", log2f(x))
APPROXIMATE(fast_reciprocal, "rcp.approx.ftz.f32", 1.0f / x)
APPROXIMATE(fast_sqrt, "sqrt.approx.f32", sqrtf(x))
APPROXIMATE(fast_sqrt_normal, "sqrt.approx.ftz.f32", sqrtf(x))
APPROXIMATE(fast_rsqrt, "rsqrt.approx.ftz.f32", 1.0f / sqrtf(x))
#undef APPROXIMATE

INLINE float fast_sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp2(-LOG2_E * x)); }
