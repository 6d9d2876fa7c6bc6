// dx = scale * y * (dy - sum(dy * y)) over each row, and 0 where causality hides a column.
//
// Traffic   One read of the visible part of y and dy, and one write. A LONG row is read twice.
// Numerics  fp32, rounded once.

#include "softmax.cuh"

struct Tile {
  const Row& row;
  const int tile;
  Vector ys[VECTORS], dys[VECTORS];

  INLINE Tile(const Row& row, int tile, const T* y, const T* dy) : row(row), tile(tile) {
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      if (!row.sees(tile, i)) continue;
      ys[i] = load_packed<VEC>(y + row.col(tile, i));
      dys[i] = load_packed<VEC>(dy + row.col(tile, i));
    }
  }

  INLINE float dot() const {
    float sum = 0.0f;
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      if (!row.sees(tile, i)) continue;
      Floats<VEC> products;
      UNROLL for (int j = 0; j < VEC; ++j) products[j] = ys[i][j] * dys[i][j];
      products = row.clip(products, row.col(tile, i), 0.0f);
      UNROLL for (int j = 0; j < VEC; ++j) sum += products[j];
    }
    return sum;
  }

  INLINE void write(T* dx, float dot, float scale) const {
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      if (!row.sees(tile, i)) continue;
      Floats<VEC> values;
      UNROLL for (int j = 0; j < VEC; ++j) values[j] = scale * ys[i][j] * (dys[i][j] - dot);
      store(dx + row.col(tile, i), row.clip(values, row.col(tile, i), 0.0f));
    }
  }
};

KERNEL softmax_backward(
    const T* __restrict__ dy, const T* __restrict__ y, T* __restrict__ dx, u64 rows, u64 queries,
    int cols, float scale) {
  const u64 index = thread_row();
  if (index >= rows) cols = 0;
  dy += index * cols, y += index * cols, dx += index * cols;
  const Row row(dx, cols, visible_cols(CAUSAL ? index % queries : 0, queries, cols));
  RowReducer<ROW_THREADS> reducer;

  const float edge_y = row.sees_edge() ? to_float(y[row.edge()]) : 0.0f;
  const float edge_dy = row.sees_edge() ? to_float(dy[row.edge()]) : 0.0f;
  float dot = 0.0f;
  if constexpr (LONG) {
    for (int tile = 0; row.sees(tile, 0); tile += TILE) dot += Tile(row, tile, y, dy).dot();
    dot = reducer.sum(dot + edge_y * edge_dy);
    for (int tile = row.span.vectors / TILE * TILE; tile >= 0; tile -= TILE) {  // Back through L2.
      const Tile part(row, tile, y, dy);
      row.zero_hidden(dx, tile);
      part.write(dx, dot, scale);
    }
  } else {
    const Tile whole(row, 0, y, dy);
    row.zero_hidden(dx, 0);
    dot = reducer.sum(whole.dot() + edge_y * edge_dy);
    whole.write(dx, dot, scale);
  }
  if (row.has_edge()) dx[row.edge()] = from_float<T>(row.sees_edge() ? scale * edge_y * (edge_dy - dot) : 0.0f);
}
