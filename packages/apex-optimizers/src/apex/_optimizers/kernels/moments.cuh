// Adam's two moments and the direction that they give, which LAMB shares.

#include "update.cuh"

#define MOMENT_PARAMETERS \
  float beta1, float beta2, int averaging, float eps, float decay, int decoupled, int debias
#define MOMENT_ARGUMENTS beta1, beta2, averaging, eps, decay, decoupled, debias

struct Moments {
  float beta1, beta2, beta3, eps, coupled_decay, decoupled_decay, debias1, debias2;

  INLINE Moments(const Controls& controls, MOMENT_PARAMETERS)
      : beta1(beta1), beta2(beta2), beta3(averaging ? 1.0f - beta1 : 1.0f), eps(eps),
        coupled_decay(decoupled ? 0.0f : decay), decoupled_decay(decoupled ? decay : 0.0f),
        debias1(controls.debias(beta1, debias)), debias2(controls.debias(beta2, debias)) {}

  INLINE void advance(float g, float p, float& m, float& v) const {
    g += coupled_decay * p;
    m = beta1 * m + beta3 * g;
    v = beta2 * v + (1.0f - beta2) * g * g;
  }

  INLINE float direction(float p, float m, float v) const {
    if constexpr (STATE_BITS == 8) {  // This kernel is short of time, and keeps no subnormal v.
      return m * debias1 * fast_reciprocal(fast_sqrt_normal(v * debias2) + eps) + decoupled_decay * p;
    }
    return __fdividef(m * debias1, fast_sqrt(v * debias2) + eps) + decoupled_decay * p;
  }
};
