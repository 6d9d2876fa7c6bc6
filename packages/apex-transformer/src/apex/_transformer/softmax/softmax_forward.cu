// y = softmax(scale * x) over the visible columns of each row, and 0 at the hidden ones.
//
// Traffic   One read of what causality leaves visible, and one write. A LONG row is read twice.
// Numerics  fp32, rounded once. A row with nothing visible above -inf is all zeros.
// Requires  If MASKED, a mask row is adjacent bytes, aligned to VEC unless the rows are RAGGED.

#include "softmax.cuh"

struct alignas(VEC) MaskBytes {
  u32 word[VEC / 4];
  INLINE bool hides(int j) const { return (word[j / 4] >> 8 * (j % 4) & 0xff) == 1; }
};

INLINE MaskBytes load_mask(const u8* mask) {
  if constexpr (!RAGGED) return *reinterpret_cast<const MaskBytes*>(mask);
  MaskBytes bytes = {};
  UNROLL for (int j = 0; j < VEC; ++j) bytes.word[j / 4] |= u32(mask[j]) << 8 * (j % 4);
  return bytes;
}

struct Tile {
  const Row& row;
  const int tile;
  Vector packed[VECTORS];
  MaskBytes bytes[VECTORS];
  Floats<VEC> values[VECTORS];

  INLINE Tile(const Row& row, int tile, const T* x, const u8* mask) : row(row), tile(tile) {
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      if (row.sees(tile, i)) packed[i] = load_packed<VEC>(x + row.col(tile, i));
    }
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      if (MASKED && row.sees(tile, i)) bytes[i] = load_mask(mask + row.col(tile, i));
    }
  }

  // Turns what was loaded into scores, and returns the highest.
  INLINE float score(float scale, float highest) {
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      if (!row.sees(tile, i)) continue;
      UNROLL for (int j = 0; j < VEC; ++j) {
        // Never fused with the later subtraction, which must give the highest score exactly 0.
        values[i][j] = MASKED && bytes[i].hides(j) ? -infinity() : __fmul_rn(packed[i][j], scale);
      }
      values[i] = row.clip(values[i], row.col(tile, i), -infinity());
      UNROLL for (int j = 0; j < VEC; ++j) highest = fmaxf(highest, values[i][j]);
    }
    return highest;
  }

  // Turns scores into exponentials, and returns their sum.
  INLINE float exponentiate(float maximum) {
    float sum = 0.0f;
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      if (!row.sees(tile, i)) continue;
      UNROLL for (int j = 0; j < VEC; ++j) sum += values[i][j] = exp_below(values[i][j], maximum);
    }
    return sum;
  }

  INLINE void write(T* y, float factor) {
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      if (!row.sees(tile, i)) continue;
      UNROLL for (int j = 0; j < VEC; ++j) values[i][j] *= factor;
      store(y + row.col(tile, i), row.clip(values[i], row.col(tile, i), 0.0f));
    }
  }
};

// With `heads_first`, blocks that run together take the same query of each head, and so find the
// mask row that they share in L2.
KERNEL softmax_forward(
    const T* __restrict__ x, const u8* __restrict__ mask, T* __restrict__ y, u64 rows, u64 heads,
    u64 queries, Array<i64, 3> mask_strides, int cols, int heads_first, float scale) {
  u64 index = thread_row(), query = 0;
  if (index >= rows) cols = 0;
  if constexpr (MASKED) {
    const u64 inner = heads_first ? heads : queries, outer = heads_first ? queries : heads;
    const u64 plane = index / inner, batch = plane / outer;
    const u64 fast = index - plane * inner, slow = plane - batch * outer, head = heads_first ? fast : slow;
    query = heads_first ? slow : fast;
    index = (batch * heads + head) * queries + query;
    mask += batch * mask_strides[0] + head * mask_strides[1] + query * mask_strides[2];
  } else if constexpr (CAUSAL) {
    query = index % queries;
  }
  x += index * cols, y += index * cols;
  const Row row(y, cols, visible_cols(query, queries, cols));
  RowReducer<ROW_THREADS> reducer;

  const auto edge_score = [&] {
    if (!row.sees_edge()) return -infinity();
    const float score = __fmul_rn(to_float(x[row.edge()]), scale);
    return MASKED && mask[row.edge()] == 1 ? -infinity() : score;
  };
  const auto inverse = [](float sum) { return sum == 0.0f ? 0.0f : 1.0f / sum; };
  float edge, maximum, factor;
  if constexpr (LONG) {
    edge = edge_score();
    float highest = fmaxf(edge, LOWEST), sum = exp_below(edge, highest);
    for (int tile = 0; row.sees(tile, 0); tile += TILE) {
      Tile part(row, tile, x, mask);
      const float before = highest;
      highest = part.score(scale, highest);
      sum = sum * exp_below(before, highest) + part.exponentiate(highest);
    }
    maximum = reducer.max(highest);
    factor = inverse(reducer.sum(sum * exp_below(highest, maximum)));
    for (int tile = row.span.vectors / TILE * TILE; tile >= 0; tile -= TILE) {  // Back through L2.
      Tile part(row, tile, x, mask);
      row.zero_hidden(y, tile);
      part.score(scale, maximum);
      part.exponentiate(maximum);
      part.write(y, factor);
    }
  } else {
    Tile whole(row, 0, x, mask);
    row.zero_hidden(y, 0);
    edge = edge_score();
    maximum = reducer.max(whole.score(scale, fmaxf(edge, LOWEST)));
    factor = inverse(reducer.sum(whole.exponentiate(maximum) + (RAGGED ? exp_below(edge, maximum) : 0.0f)));
    whole.write(y, factor);
  }
  if (row.has_edge()) y[row.edge()] = from_float<T>(row.sees_edge() ? exp_below(edge, maximum) * factor : 0.0f);
}
