// Adam and AdamW.
//
// Traffic   Reads g, p, m and v once and writes p, m and v: 28 bytes an fp32 parameter.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  Lists g, p, m, v, in any of the formats of update.cuh.

#include "moments.cuh"

KERNEL adam(PARAMETERS, MOMENT_PARAMETERS) {
  Update update(ARGUMENTS);
  const Moments moments(update, MOMENT_ARGUMENTS);
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    float &p = update.at[1][i], &m = update.at[2][i], &v = update.at[3][i];
    moments.advance(update.gradient(i), p, m, v);
    p -= update.lr * moments.direction(p, m, v);
  }
  update.finish();
}
