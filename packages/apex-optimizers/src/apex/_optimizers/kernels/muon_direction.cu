// Muon's direction, scaled to a norm of `size`, as the products take it.
//
// Traffic   Reads g and b once and writes x.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  Lists g, b, x. `norms` has the direction's norm for each tensor.

#include "update.cuh"

KERNEL muon_direction(PARAMETERS, const float* norms, float ahead, float eps, float size) {
  Update update(ARGUMENTS);
  const float norm = norms[update.index], factor = size / (norm < eps ? eps : norm);
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    const float b = update.at[1][i];
    update.at[2][i] = (b + ahead * (update.gradient(i) - b)) * factor;
  }
  update.finish();
}
