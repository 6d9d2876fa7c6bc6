// NovoGrad's update, given each tensor's running gradient norm.
//
// Traffic   Reads g, p and m once and writes p and m: 20 bytes an fp32 parameter.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  Lists g, p, m.

#include "update.cuh"

KERNEL novograd(PARAMETERS, const float* norms, float beta1, float beta2, int averaging, float eps,
                float decay, int decoupled, int debias) {
  Update update(ARGUMENTS);
  const float beta3 = averaging ? 1.0f - beta1 : 1.0f;
  const float debias1 = update.debias(beta1, debias);
  const float shrink = 1.0f / (norms[update.index] * sqrtf(update.debias(beta2, debias)) + eps);
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    float g = update.gradient(i), &p = update.at[1][i], &m = update.at[2][i];
    m = beta1 * m + beta3 * (decoupled ? g : g * shrink + decay * p);
    p -= update.lr * (decoupled ? m * debias1 * shrink + decay * p : m * debias1);
  }
  update.finish();
}
