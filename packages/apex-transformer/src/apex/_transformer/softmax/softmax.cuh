// What both directions of softmax share: which columns of a row a thread holds.
//
// Mapping   ROW_THREADS threads share a row, and a tile of it: thread t holds vectors t,
//           t + ROW_THREADS and so on, VECTORS in all. A row is one tile, unless it is LONG.
//           RAGGED rows are not whole vectors, and their edges go one to a thread.
// Requires  Tensors are contiguous from a 16-byte boundary, so their rows have the same edges.

#include "row_reduce.cuh"
#include "row_span.cuh"

constexpr int TILE = ROW_THREADS * VECTORS;
static_assert(!RAGGED || ROW_THREADS >= 2 * VEC - 2, "each edge needs a thread");

struct Row {
  RowSpan span;
  int lane;
  int visible;  // Later columns are hidden by causality: they are not read, and get zeros.

  INLINE Row(const T* start, int cols, int visible)
      : span(RAGGED ? RowSpan(start, cols) : RowSpan(cols)), lane(threadIdx.x % ROW_THREADS), visible(visible) {}

  // Of this thread's vector `i` in the tile that starts at vector `tile`.
  INLINE int col(int tile, int i) const { return span.vector_col(tile + lane + i * ROW_THREADS); }
  INLINE bool has(int tile, int i) const { return tile + lane + i * ROW_THREADS < span.vectors; }
  INLINE bool sees(int tile, int i) const { return has(tile, i) && (!CAUSAL || col(tile, i) < visible); }

  INLINE int edge() const { return span.edge_col(lane); }
  INLINE bool has_edge() const { return RAGGED && lane < span.edges; }
  INLINE bool sees_edge() const { return has_edge() && (!CAUSAL || edge() < visible); }

  // Puts `filler` in the hidden part of the one vector that the diagonal crosses.
  INLINE Floats<VEC> clip(Floats<VEC> values, int col, float filler) const {
    if (CAUSAL && col + VEC > visible) {
      UNROLL for (int j = 0; j < VEC; ++j) values[j] = col + j < visible ? values[j] : filler;
    }
    return values;
  }

  INLINE void zero_hidden(T* out, int tile) const {
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      if (CAUSAL && has(tile, i) && !sees(tile, i)) store_packed(out + col(tile, i), Vector{});
    }
  }
};

INLINE u64 thread_row() { return u64(blockIdx.x) * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS; }

// The last query sees every key, and each earlier one sees a key less.
INLINE int visible_cols(u64 query, u64 queries, int cols) {
  return CAUSAL ? int(larger(i64(cols) - i64(queries - 1 - query), 0ll)) : cols;
}
