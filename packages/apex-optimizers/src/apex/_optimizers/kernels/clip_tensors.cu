// Shrinks x in place, given the norm of all tensors together.
//
// Traffic   One read and one write of x, or nothing if the norm is within the limit.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  List x.

#include "controls.cuh"

KERNEL clip_tensors(PARAMETERS) {
  const Controls controls(CONTROL_ARGUMENTS);
  if (controls.clip == 1.0f) return;
  Tile tile(TILE_ARGUMENTS);
  UNROLL for (int i = 0; i < ITEMS; ++i) tile.at[0][i] *= controls.clip;
  tile.write_back();
}
