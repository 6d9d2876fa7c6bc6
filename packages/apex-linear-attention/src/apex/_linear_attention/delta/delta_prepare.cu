// All that a chunk needs and that depends on no state: its `Keys` and each head's `Mixing`.
//
// Mapping   A block takes one slot and key head, and that head's GROUP heads in turn. A warp has 16
//           rows of `triangles`. Its blocks count from the diagonal to the right, and wrap around.
// Numerics  M^T = A^T - M^T beta A^T is solved by substitution, with twice the digits of T. A series
//           of powers of A would be cheaper, but its terms grow like binomials where keys repeat.

#include "chunks.cuh"
#include "refuse.cuh"
#include "row_reduce.cuh"

constexpr int PIECES = WIDTH / 8, ROWS_AT_ONCE = THREADS / PIECES;
// A stronger decay than 2^-64 changes no result, and would cost the running sum its digits.
constexpr float STRONGEST_DECAY = -64.0f;
using KeyTile = Tile<CHUNK, 1>;

// The right factors of the substitution: -beta A^T, but -beta M^T in the blocks on the diagonal.
struct System {
  alignas(16) T high[CHUNK * CHUNK], low[CHUNK * CHUNK];

  INLINE void write(int row, int col, const Split& x) { Tile<CHUNK>{high}.write(row, col, x.high), Tile<CHUNK>{low}.write(row, col, x.low); }

  INLINE void add_product(Block& sum, const Split& x, int row, int col) {
    sum.add(x.high, Tile<CHUNK>{low}.right(row, col)), x.add_product_to(sum, Tile<CHUNK>{high}.right(row, col));
  }
};

struct Shared {
  union {
    alignas(16) T keys[2][PIECES * KeyTile::PITCH];
    System system;
  };
  Gates gates[GROUP];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == BLOCKS * WARP, "");

struct Rows {
  Piece pieces[CHUNK / ROWS_AT_ONCE];

  INLINE Rows(const T* first, i64 stride, int count) {
    UNROLL for (int i = 0; i < CHUNK / ROWS_AT_ONCE; ++i) {
      const int row = i * ROWS_AT_ONCE + threadIdx.x / PIECES;
      pieces[i] = row < count ? load_packed<8>(first + row * stride + threadIdx.x % PIECES * 8) : Piece{};
    }
  }

  // An `eps` of zero leaves them as they are.
  INLINE void normalize_into(KeyTile tile, float* factors, float eps) const {
    UNROLL for (int i = 0; i < CHUNK / ROWS_AT_ONCE; ++i) {
      const int row = i * ROWS_AT_ONCE + threadIdx.x / PIECES;
      Floats<8> x = unpack(pieces[i]);
      Floats<1> squares{};
      UNROLL for (int j = 0; j < 8; ++j) squares[0] += x[j] * x[j];
      squares = lane_reduce<PIECES>(squares, Sum());
      const float factor = eps > 0 ? fast_rsqrt(squares[0] + eps) : 1.0f;
      UNROLL for (int j = 0; j < 8; ++j) x[j] *= factor;
      store(tile.piece(row, threadIdx.x % PIECES), x);
      if (threadIdx.x % PIECES == 0) factors[row] = factor;
    }
  }
};

INLINE void store_without_pad(T* target, KeyTile tile) {
  UNROLL for (int i = 0; i < CHUNK * PIECES; i += THREADS) {
    store_packed(target + 8 * (i + threadIdx.x), load_packed<8>(tile.piece(threadIdx.x % CHUNK, threadIdx.x / CHUNK + i / CHUNK)));
  }
}

// One warp's work. A lane takes two tokens.
INLINE void sum_gates(Gates& gates, const G* g, const BETA* beta, int stride, int count) {
  Floats<2> sums, rates, e, f;
  UNROLL for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane() + i;
    const float decay = token < count ? to_float(g[token * stride]) * LOG2_E : 0.0f;
    sums[i] = decay < STRONGEST_DECAY ? STRONGEST_DECAY : decay;
    rates[i] = token < count ? to_float(beta[token * stride]) : 0.0f;
  }
  const float through = running_sum(sums[0] + sums[1]), last = __shfl_sync(ALL_LANES, through, WARP - 1);
  sums = {{through - sums[1], through}};
  UNROLL for (int i = 0; i < 2; ++i) e[i] = fast_exp2(sums[i]), f[i] = fast_exp2(last - sums[i]);
  store(gates.e + 2 * lane(), e), store(gates.f + 2 * lane(), f);
  store(gates.beta + 2 * lane(), rates), store(gates.sums + 2 * lane(), sums);
}

// Solves m = a + m @ steps, where both are zero up to the diagonal.
INLINE Block substitute(Block m, const Block& steps) {
  UNROLL for (int k = 1; k < 15; ++k) {
    const int late = k / 8;
    UNROLL for (int rows = 0; rows <= late; ++rows) {
      const float known = __shfl_sync(ALL_LANES, m.at[4 * late + 2 * rows + k % 2], k % 8 / 2, 4);
      UNROLL for (int i = 2 * late; i < 4; ++i) {
        const int place = i / 2 * 4 + i % 2;
        m.at[place + 2 * rows] += known * __shfl_sync(ALL_LANES, steps.at[place + 2 * late], k % 8 * 4 + lane() % 4);
      }
    }
  }
  return m;
}

// Also refuses bad bounds, and clears the spare tokens of `o` if that is given.
KERNEL delta_prepare(const T* q, const T* k, const G* g, const BETA* beta, const int* bounds, Keys* all_keys, Mixing* all_mixing, T* o,
                     Strides q_strides, Strides k_strides, int sequences, int tokens, int key_heads, float scale, float eps) {
  Shared& shared = *dynamic_shared<Shared>();
  const int slot = blockIdx.x / key_heads, key_head = blockIdx.x % key_heads, heads = key_heads * GROUP, warp = own_warp();
  const Layout layout{bounds, sequences, tokens};
  if (bounds && key_head == 0 && threadIdx.x == 0 && slot <= sequences) {
    in_range(slot ? "each of bounds, given the one before it," : "the first of bounds", bounds[slot], slot ? layout.bound(slot - 1) : 0, slot ? tokens : 0);
  }
  bool is_spare;
  const Span span = layout.chunk(slot, is_spare);
  if (span.count < 1) return;
  const i64 place = layout.place(span, heads, key_head * GROUP);
  if (is_spare) {
    if (o) clear_rows<8>(o + place * VALUE_WIDTH, i64(heads) * VALUE_WIDTH, span.count, GROUP * VALUE_WIDTH);
    return;
  }

  Keys& keys = all_keys[blockIdx.x];
  const KeyTile k_tile{shared.keys[0]}, q_tile{shared.keys[1]};
  const Rows k_rows(span.first(k, k_strides, key_head), k_strides[1], span.count), q_rows(span.first(q, q_strides, key_head), q_strides[1], span.count);
  _Pragma("unroll 1") for (int head = warp; head < GROUP; head += BLOCKS) sum_gates(shared.gates[head], g + place + head, beta + place + head, heads, span.count);
  k_rows.normalize_into(k_tile, keys.k_factor, eps), q_rows.normalize_into(q_tile, keys.q_factor, eps);
  __syncthreads();
  store_without_pad(keys.k, k_tile), store_without_pad(keys.q, q_tile);

  // K K^T from the diagonal on, and Q K^T up to it.
  Block products[BLOCKS] = {}, own_scores = {};
  _Pragma("unroll 2") for (int i = 0; i < KEY_BLOCKS; ++i) {
    const Left own_k = k_tile.left(warp, i), own_q = q_tile.left(warp, i);
    products[0].add(own_k, transposed(own_k)), own_scores.add(own_q, transposed(own_k));
    UNROLL for (int d = 1; d < BLOCKS; ++d) {
      Left own;
      UNROLL for (int j = 0; j < 4; ++j) own.pair[j] = warp + d < BLOCKS ? own_k.pair[j] : own_q.pair[j];
      products[d].add(own, k_tile.right_t((warp + d) % BLOCKS, i));
    }
  }

  _Pragma("unroll 1") for (int head = 0; head < GROUP; ++head) {
    const Gates& gates = shared.gates[head];
    Mixing& mixing = all_mixing[i64(blockIdx.x) * GROUP + head];
    const Tile<CHUNK> triangles{mixing.triangles};
    if (threadIdx.x < sizeof gates / 16) store(mixing.gates.e + 4 * threadIdx.x, load<4>(gates.e + 4 * threadIdx.x));
    const Block own_sums = by_row(gates.sums + 16 * warp), minus_beta = by_row(gates.beta + 16 * warp) * -1.0f;
    Block m[BLOCKS], p;
    UNROLL for (int d = 0; d < BLOCKS; ++d) {
      const Block sums = by_col(gates.sums + (warp + d) % BLOCKS * 16);
      UNROLL for (int i = 0; i < 8; ++i) {
        const bool is_upper = d > 0 ? warp + d < BLOCKS : Block::col(i) > Block::row(i);
        const float decay = fast_exp2((sums.at[i] - own_sums.at[i]) * (is_upper ? 1.0f : -1.0f));
        m[d].at[i] = d > 0 || is_upper ? products[d].at[i] * decay : 0.0f;
        if (d == 0) p.at[i] = is_upper ? 0.0f : own_scores.at[i] * decay * scale;
      }
    }
    m[0] = substitute(m[0], m[0] * minus_beta);
    __syncthreads();
    UNROLL for (int d = 0; d < BLOCKS; ++d) {
      if (warp + d < BLOCKS) shared.system.write(warp, warp + d, Split(m[d] * minus_beta));
      else triangles.write(warp, warp + d - BLOCKS, (m[d] * scale).rounded());
    }
    __syncthreads();
    triangles.write(warp, warp, (p + m[0] * -1.0f).rounded());
    UNROLL for (int d = 1; d < BLOCKS; ++d) {
      if (warp + d >= BLOCKS) continue;
      const Split known(m[d - 1]);
      UNROLL for (int later = 1; later < BLOCKS; ++later) {
        if (later >= d && warp + later < BLOCKS) shared.system.add_product(m[later], known, warp + d - 1, warp + later);
      }
      shared.system.add_product(m[d], Split(m[d]), warp + d, warp + d);
      triangles.write(warp, warp + d, (m[d] * -1.0f).rounded());
    }
  }
}
