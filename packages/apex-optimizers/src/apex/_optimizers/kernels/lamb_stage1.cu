// LAMB's first pass as amp_C has it, which also stores the direction u.
//
// Traffic   Reads g, p, m and v once and writes m, v and u: 28 bytes an fp32 parameter.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout. The order of each sum is fixed.
// Requires  Lists g, p, m, v, u; u may be g. Given `decays`, it has each tensor's weight decay.

#include "moments.cuh"

KERNEL lamb_stage1(PARAMETERS, const float* decays, MOMENT_PARAMETERS) {
  Update update(ARGUMENTS);
  if (decays) decay = decays[update.index];
  const Moments moments(update, MOMENT_ARGUMENTS);
  Floats<2> squares = {};
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    float p = update.at[1][i], &m = update.at[2][i], &v = update.at[3][i], &u = update.at[4][i];
    moments.advance(update.gradient(i), p, m, v);
    u = update.has(i) ? moments.direction(p, m, v) : 0.0f;
    squares[0] += p * p;
    squares[1] += u * u;
  }
  update.finish();
  update.contribute(squares);
}
