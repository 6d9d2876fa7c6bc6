// Adagrad.
//
// Traffic   Reads g, p and h once and writes p and h: 20 bytes an fp32 parameter.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  Lists g, p, h.

#include "update.cuh"

KERNEL adagrad(PARAMETERS, float eps, float decay, int decoupled) {
  Update update(ARGUMENTS);
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    float g = update.gradient(i), &p = update.at[1][i], &h = update.at[2][i];
    if (!decoupled) g += decay * p;
    h += g * g;
    p -= update.lr * (__fdividef(g, fast_sqrt(h) + eps) + (decoupled ? decay * p : 0.0f));
  }
  update.finish();
}
