// All that a chunk needs and that depends on no state: its `Keys` and each head's `Mixing`.
//
// Mapping   A block takes one slot and key head, and that head's GROUP heads two at a time.
// Numerics  M comes from forward substitution in fp32, one thread to a column. A series of powers
//           of A would be cheaper, but its terms grow like binomials where keys repeat.

#include "chunks.cuh"
#include "refuse.cuh"
#include "row_reduce.cuh"

constexpr int PIECES = WIDTH / 8, ROWS_AT_ONCE = THREADS / PIECES, AT_ONCE = GROUP > 1 ? 2 : 1;
// A stronger decay than 2^-64 changes no result, and would cost the running sum its digits.
constexpr float STRONGEST_DECAY = -64.0f;
using KeyTile = Tile<CHUNK, 1>;
using Triangles = Tile<CHUNK, 1>;

struct Shared {
  union {
    alignas(16) T keys[2][PIECES * KeyTile::PITCH];
    alignas(16) float system[AT_ONCE][CHUNK][CHUNK + 4];  // A^T
  };
  alignas(16) T triangles[AT_ONCE][CHUNK / 8 * Triangles::PITCH];
  Gates gates[AT_ONCE];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "");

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

template <int COLS> INLINE void store_without_pad(T* target, Tile<CHUNK, 1> tile) {
  UNROLL for (int i = 0; i < CHUNK * COLS / 8; i += THREADS) {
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

template <int FROM, int TO> INLINE void eliminate(float (&m)[CHUNK], const float (&system)[CHUNK][CHUNK + 4], const float* beta) {
  UNROLL for (int k = FROM; k < TO; ++k) {
    const float written = beta[k] * m[k];
    UNROLL for (int i = (k + 1) / 4 * 4; i < CHUNK; i += 4) {
      const Floats<4> a = load<4>(&system[k][i]);
      UNROLL for (int j = 0; j < 4; ++j) {
        if (i + j > k) m[i + j] -= a[j] * written;
      }
    }
  }
}

INLINE void solve_column(Triangles triangles, const float (&system)[CHUNK][CHUNK + 4], const float* beta, int col) {
  float m[CHUNK];
  UNROLL for (int i = 0; i < CHUNK; i += 4) {
    const Floats<4> a = load<4>(&system[col][i]);
    UNROLL for (int j = 0; j < 4; ++j) m[i + j] = a[j];
  }
  if (col < WARP) eliminate<0, WARP>(m, system, beta);
  eliminate<WARP, CHUNK>(m, system, beta);
  UNROLL for (int i = 1; i < CHUNK; ++i) {
    if (i > col) *triangles.element(i, col) = from_float<T>(-m[i]);
  }
}

// Also refuses bad bounds, and clears the spare tokens of `o` if that is given.
KERNEL delta_prepare(const T* q, const T* k, const G* g, const BETA* beta, const int* bounds, Keys* all_keys, Mixing* all_mixing, T* o,
                     Strides q_strides, Strides k_strides, int sequences, int tokens, int key_heads, float scale, float eps) {
  Shared& shared = *dynamic_shared<Shared>();
  const int slot = blockIdx.x / key_heads, key_head = blockIdx.x % key_heads, heads = key_heads * GROUP, warp = threadIdx.x / WARP;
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
  if (warp < AT_ONCE) sum_gates(shared.gates[warp], g + place + warp, beta + place + warp, heads, span.count);
  k_rows.normalize_into(k_tile, keys.k_factor, eps), q_rows.normalize_into(q_tile, keys.q_factor, eps);
  __syncthreads();
  store_without_pad<WIDTH>(keys.k, k_tile), store_without_pad<WIDTH>(keys.q, q_tile);

  // A warp has 16 rows of K K^T and K Q^T, from the diagonal on.
  Block kk[BLOCKS] = {}, kq[BLOCKS] = {};
  _Pragma("unroll 2") for (int i = 0; i < KEY_BLOCKS; ++i) {
    const Left own = k_tile.left(warp, i);
    UNROLL for (int col = 0; col < BLOCKS; ++col) {
      if (col >= warp) kk[col].add(own, k_tile.right_t(col, i)), kq[col].add(own, q_tile.right_t(col, i));
    }
  }

  _Pragma("unroll 1") for (int head = 0; head < GROUP; head += AT_ONCE) {
    const int count = smaller(AT_ONCE, GROUP - head);
    __syncthreads();
    if (head > 0) {
      if (warp < count) sum_gates(shared.gates[warp], g + place + head + warp, beta + place + head + warp, heads, span.count);
      __syncthreads();
    }
    _Pragma("unroll 1") for (int which = 0; which < count; ++which) {
      const float* sums = shared.gates[which].sums;
      const Block from = by_row(sums + 16 * warp);
      UNROLL for (int col = 0; col < BLOCKS; ++col) {
        const Block to = by_col(sums + 16 * col);
        Block a, p;
        UNROLL for (int i = 0; i < 8; ++i) {
          const int distance = 16 * (col - warp) + Block::col(i) - Block::row(i);
          const float decay = fast_exp2(to.at[i] - from.at[i]);
          a.at[i] = distance > 0 ? kk[col].at[i] * decay : 0.0f;
          p.at[i] = distance >= 0 ? kq[col].at[i] * decay * scale : 0.0f;
        }
        Triangles{shared.triangles[which]}.write(warp, col, p.rounded());
        UNROLL for (int i = 0; i < 8; i += 2) {
          store(&shared.system[which][16 * warp + Block::row(i)][16 * col + Block::col(i)], Floats<2>{{a.at[i], a.at[i + 1]}});
        }
      }
    }
    __syncthreads();
    if (const int which = threadIdx.x / CHUNK; which < count) {
      solve_column({shared.triangles[which]}, shared.system[which], shared.gates[which].beta, threadIdx.x % CHUNK);
    }
    __syncthreads();
    for (int which = 0; which < count; ++which) {
      Mixing& mixing = all_mixing[i64(blockIdx.x) * GROUP + head + which];
      store_without_pad<CHUNK>(mixing.triangles, {shared.triangles[which]});
      if (threadIdx.x < CHUNK) store(mixing.gates.e + 4 * threadIdx.x, load<4>(shared.gates[which].e + 4 * threadIdx.x));
    }
  }
}
