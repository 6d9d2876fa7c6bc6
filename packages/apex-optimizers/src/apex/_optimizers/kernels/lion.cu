// Lion: a step of fixed size along the sign of a blend of momentum and gradient.
//
// Traffic   Reads g, p and m once and writes p and m: 20 bytes an fp32 parameter.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  Lists g, p, m.

#include "update.cuh"

KERNEL lion(PARAMETERS, float beta1, float beta2, float decay) {
  Update update(ARGUMENTS);
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    float g = update.gradient(i), &p = update.at[1][i], &m = update.at[2][i];
    const float blend = beta1 * m + (1.0f - beta1) * g;
    const float sign = blend > 0.0f ? 1.0f : blend < 0.0f ? -1.0f : blend;  // Keeps 0 and NaN.
    p -= update.lr * (sign + decay * p);
    m = beta2 * m + (1.0f - beta2) * g;
  }
  update.finish();
}
