// SGD with momentum.
//
// Traffic   Reads g, p and b once and writes p and b: 20 bytes an fp32 parameter.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  Lists g, p, b. Without momentum, b is neither read nor written.

#include "update.cuh"

KERNEL sgd(PARAMETERS, float momentum, float dampening, float decay, int nesterov, int first,
           int decay_after) {
  Update update(ARGUMENTS);
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    float g = update.gradient(i), &p = update.at[1][i], &b = update.at[2][i];
    if (!decay_after) g += decay * p;
    if (momentum != 0.0f) {
      b = first ? g : momentum * b + (1.0f - dampening) * g;
      g = nesterov ? g + momentum * b : b;
    }
    if (decay_after) g += decay * p;
    p -= update.lr * g;
  }
  update.finish();
}
