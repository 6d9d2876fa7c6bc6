// How the elementwise kernels walk a matrix.
//
// The columns are cut into `strips` of 2^shift vectors, and `groups` blocks share the rows of each.
// A thread keeps its VEC columns, so it sums their bias gradient in registers.
// It has BATCH rows in flight.

struct Tile {
  u32 group;
  int down;  // Rows that the block covers with one access.
  i64 column, first, step, rows;

  INLINE Tile(i64 rows, u32 strips, u32 groups, int shift) : rows(rows) {
    group = blockIdx.x / strips;
    down = THREADS >> shift;
    column = ((i64(blockIdx.x - group * strips) << shift) + (threadIdx.x & ((1 << shift) - 1))) * VEC;
    first = i64(group) * down * BATCH + (threadIdx.x >> shift);
    step = i64(groups) * down * BATCH;
  }

  INLINE bool has(i64 start, int k) const { return start + k * down < rows; }

  // Last rows first: the product that came before left those in L2.
  INLINE i64 row(i64 start, int k) const { return rows - 1 - (start + k * down); }
};
