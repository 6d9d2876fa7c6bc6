// out = x where the mask is set and else 0, plus `onto` unless that is null. `out` may be either.
//
// Traffic   One read of x, the mask and `onto`, one write of out.
// Requires  Contiguous matrices; every pointer and `cols` aligned to VEC elements.

#include "../include/tile.cuh"

struct alignas(VEC) Flags { u8 at[VEC]; };

KERNEL apply_mask(const T* x, const u8* mask, const T* onto, T* out, i64 rows, i64 cols, u32 strips, u32 groups,
                  int shift) {
  const Tile tile(rows, strips, groups, shift);
  if (tile.column >= cols) return;
  Packed<T, VEC> inputs[BATCH] = {}, sums[BATCH] = {};
  Flags flags[BATCH] = {};
  UNROLL for (int k = 0; k < BATCH; ++k) {
    if (!tile.has(tile.first, k)) continue;
    const i64 at = tile.row(tile.first, k) * cols + tile.column;
    inputs[k] = load_packed<VEC>(x + at);
    flags[k] = *reinterpret_cast<const Flags*>(mask + at);
    if (onto) sums[k] = load_packed<VEC>(onto + at);
  }
  UNROLL for (int k = 0; k < BATCH; ++k) {
    Floats<VEC> values;
    UNROLL for (int i = 0; i < VEC; ++i) values[i] = sums[k][i] + (flags[k].at[i] ? inputs[k][i] : 0.0f);
    if (tile.has(tile.first, k)) store(out + tile.row(tile.first, k) * cols + tile.column, values);
  }
}
