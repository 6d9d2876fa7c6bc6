// out = a * x + b * y. Raises the flag for a non-finite value in the inputs that are checked.
//
// Traffic   One read of x and of y, and one write of out.
// Mapping   One tile a block: see tile.cuh.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  Lists x, y, out; out may be either input.

#include "controls.cuh"

KERNEL axpby(PARAMETERS, float a, float b, int check_x, int check_y) {
  Tile tile(TILE_ARGUMENTS);
  bool finite = true;
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    const float x = tile.at[0][i], y = tile.at[1][i];
    finite &= (!check_x || is_finite(x)) && (!check_y || is_finite(y));
    tile.at[2][i] = a * x + b * y;
  }
  tile.write_back();
  if (!finite) *flag = 1;
}
