// LAMB's first pass: advances the moments, and takes the norms of weights and direction.
//
// Traffic   Reads g, p, m and v once and writes m and v: 24 bytes an fp32 parameter.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout. The order of each sum is fixed.
// Requires  Lists g, p, m, v.

#include "moments.cuh"

KERNEL lamb_moments(PARAMETERS, MOMENT_PARAMETERS) {
  Update update(ARGUMENTS);
  const Moments moments(update, MOMENT_ARGUMENTS);
  Floats<2> squares = {};
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    float p = update.at[1][i], &m = update.at[2][i], &v = update.at[3][i];
    moments.advance(update.gradient(i), p, m, v);
    const float u = update.has(i) ? moments.direction(p, m, v) : 0.0f;
    squares[0] += p * p;
    squares[1] += u * u;
  }
  update.finish();
  update.contribute(squares);
}
