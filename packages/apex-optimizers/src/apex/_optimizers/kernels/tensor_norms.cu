// Each tile's part of the norm of x * scale.
//
// Traffic   One read of x.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout. The order of each sum is fixed.
// Requires  List x.

#include "controls.cuh"

KERNEL tensor_norms(PARAMETERS) {
  const Controls controls(CONTROL_ARGUMENTS);
  const Tile tile(TILE_ARGUMENTS);
  Floats<1> part = {};
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    const float x = tile.at[0][i] * controls.scale;
    part = Merge()(part, Floats<1>{{MAX_NORM ? fabsf(x) : x * x}});
  }
  tile.contribute(part);
}
