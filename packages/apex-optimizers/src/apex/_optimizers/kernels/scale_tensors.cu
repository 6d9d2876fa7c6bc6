// y = x * scale. Raises the flag for a non-finite x; with NORMS, also takes the norm of x.
//
// Traffic   One read of x and one write of y.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  Lists x, y; y may be x.

#include "controls.cuh"

KERNEL scale_tensors(PARAMETERS) {
  const Controls controls(CONTROL_ARGUMENTS);
  Tile tile(TILE_ARGUMENTS);
  Floats<1> squares = {};
  bool finite = true;
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    const float x = tile.at[0][i];
    finite &= is_finite(x);
    squares[0] += x * x;
    tile.at[1][i] = x * controls.scale;
  }
  tile.write_back();
  if (!finite) *flag = 1;
  if constexpr (NORMS > 0) tile.contribute(squares);
}
