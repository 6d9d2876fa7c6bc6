// LAMB's second pass. It derives the direction from the moments again, so none is stored.
//
// Traffic   Reads p, m and v once and writes p: 16 bytes an fp32 parameter.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  Lists g (unused), p, m, v.

#include "moments.cuh"
#include "trust_ratio.cuh"

KERNEL lamb_weights(PARAMETERS, const float* weight_norms, const float* update_norms, int adapt,
                    MOMENT_PARAMETERS) {
  Update update(ARGUMENTS);
  const Moments moments(update, MOMENT_ARGUMENTS);
  const float rate = update.lr * trust_ratio(weight_norms, update_norms, update.index, adapt);
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    float& p = update.at[1][i];
    p -= rate * moments.direction(p, update.at[2][i], update.at[3][i]);
  }
  update.finish();
}
