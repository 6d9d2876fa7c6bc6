// LAMB's second pass as amp_C has it, from a stored direction u.
//
// Traffic   Reads u and p once and writes p: 12 bytes an fp32 parameter.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  Lists u, p.

#include "update.cuh"
#include "trust_ratio.cuh"

KERNEL lamb_stage2(PARAMETERS, const float* weight_norms, const float* update_norms, int adapt) {
  Update update(ARGUMENTS);
  const float rate = update.lr * trust_ratio(weight_norms, update_norms, update.index, adapt);
  UNROLL for (int i = 0; i < ITEMS; ++i) update.at[1][i] -= rate * update.at[0][i];
  update.finish();
}
