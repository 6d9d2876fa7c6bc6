// Muon's momentum, and each tile's part of the norm of the direction that it gives.
//
// Traffic   Reads g and b once and writes b.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store. The order of each sum is fixed.
// Requires  Lists g, p, b; p is not touched. `ahead` is the share of g in the direction.

#include "update.cuh"

KERNEL muon_momentum(PARAMETERS, float rate, float ahead) {
  Update update(ARGUMENTS);
  Floats<1> squares = {};
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    float g = update.gradient(i), &b = update.at[2][i];
    b += rate * (g - b);
    const float u = b + ahead * (g - b);
    squares[0] += u * u;
  }
  update.finish();
  update.contribute(squares);
}
