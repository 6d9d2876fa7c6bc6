// The gradients of a chunk's inputs, from its `Strip`s. In the words of chunks.cuh:
//
//     X = scale (dO R^T) * D beta;  Z = -beta (Y R^T) * D beta below the diagonal
//     dQ = scale e dO S^T + X K;  K1 = -e beta Y S^T + Z K;  K2 = f beta R dS'^T + X^T Q + Z^T K
//     dK = K1 + K2;  dV = beta Y;  dbeta = diagonal(Y R^T);  dG = rowsum(Q * dQ + K * (K1 - K2))
//
// dG's last entry also gets sum(S' * dS'), and dg is the running sum of dG from the end.
//
// Mapping   A block takes one slot and key head, and sums over its GROUP heads, whose value columns
//           pass through shared memory in slices. A warp has 16 tokens and half of the key columns.
// Numerics  Under strong decay the terms of dg cancel. Both sides use the same rounded X and Z, so
//           what remains is an error of fp32.

#include "chunks.cuh"
#include "row_reduce.cuh"

constexpr int SLICE = 32, SLICES = VALUE_WIDTH / SLICE, OWN = KEY_BLOCKS / 2, WARPS = THREADS / WARP;
using SliceTile = Tile<CHUNK, 2>;

struct alignas(16) Stage {
  union {
    Strip strips[SLICE / 16][2];
    T squares[2][CHUNK * CHUNK];  // X and Z, after a head's last slice.
  };
  T d_o[SLICE / 8 * SliceTile::PITCH];
  Gates gates;
};

struct Shared {
  Keys keys;
  Stage stages[STAGES];
  // Each half's share of dG, rowsum(Q * dQ) and rowsum(K * dK).
  float d_sums[2][CHUNK], along_q[2][CHUNK], along_k[2][CHUNK], d_last[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && WARPS == 2 * BLOCKS, "");

// This lane's share of rowsum(x * tile) for its two rows.
INLINE Floats<2> row_dots(const Block (&x)[OWN], Tile<CHUNK> tile, int row, int first_col) {
  Floats<2> dots{};
  UNROLL for (int c = 0; c < OWN; ++c) {
    const Block other = widened(tile.left(row, first_col + c));
    UNROLL for (int i = 0; i < 8; ++i) dots[i / 2 % 2] += x[c].at[i] * other.at[i];
  }
  return dots;
}

// This thread's share of sum(S * dS') in a slice.
INLINE float state_dot(const Stage& stage) {
  float dot = 0;
  UNROLL for (int at = 0; at < SLICE * WIDTH; at += 8 * THREADS) {
    const int place = at + 8 * threadIdx.x;
    const Strip* pair = stage.strips[place / (16 * WIDTH)];
    const Floats<8> a = load<8>(pair[0].state + place % (16 * WIDTH)), b = load<8>(pair[1].state + place % (16 * WIDTH));
    UNROLL for (int i = 0; i < 8; ++i) dot += a[i] * b[i];
  }
  return dot;
}

// Eight neighbouring columns of Y for one token. The lanes name rows of Y^T in the order that gives those.
INLINE Floats<8> piece_of_y(Stage& stage, int warp) {
  const int col = lane() % 8 / 2 * 8 + lane() / 8 * 2 + lane() % 2;
  Piece piece;
  load_matrices<true>(piece.word, Tile<16>{stage.strips[col / 16][1].tokens}.piece(col % 16, warp));
  return unpack(piece);
}

// Takes one head's gradient back through the normalisation, and adds it to the others'. Those are
// held in T, since the registers have no room for more.
INLINE void add_gradient(Left (&sum)[OWN], const Block (&d)[OWN], Tile<CHUNK> tile, const float* factors, const float (&along)[2][CHUNK],
                         bool normalized, int row, int first_col) {
  const Block factor = by_row(factors + 16 * row);
  const Block radial = normalized ? (by_row(along[0] + 16 * row) + by_row(along[1] + 16 * row)) * -1.0f : Block{};
  UNROLL for (int c = 0; c < OWN; ++c) {
    const Block own = (d[c] + widened(tile.left(row, first_col + c)) * radial) * factor;
    sum[c] = (GROUP > 1 ? widened(sum[c]) + own : own).rounded();
  }
}

// Stores a warp's blocks by way of their place in a tile, which gives each lane 16 bytes.
INLINE void store_gradient(T* first, i64 stride, int count, const Left (&d)[OWN], Tile<CHUNK> tile, int row, int first_col) {
  __syncwarp();
  UNROLL for (int c = 0; c < OWN; ++c) tile.write(row, first_col + c, d[c]);
  __syncwarp();
  UNROLL for (int i = 0; i < OWN; ++i) {
    const int token = 16 * row + i % 2 * 8 + lane() % 8, place = 2 * first_col + i / 2 * 4 + lane() / 8;
    if (token < count) store_packed(first + token * stride + 8 * place, load_packed<8>(tile.piece(token, place)));
  }
}

KERNEL_FOR(1) delta_gradients(const Keys* all_keys, const Mixing* all_mixing, const Strip* all_strips, const T* d_o, const int* bounds,
                              T* d_q, T* d_k, T* d_v, G* d_g, BETA* d_beta, Strides d_o_strides, int sequences, int tokens, int key_heads,
                              float scale, int normalized) {
  Shared& shared = *dynamic_shared<Shared>();
  const int key_head = blockIdx.x % key_heads, heads = key_heads * GROUP;
  const int warp = own_warp(), row = warp % BLOCKS, half = warp / BLOCKS;
  const Layout layout{bounds, sequences, tokens};
  bool is_spare;
  const Span span = layout.chunk(blockIdx.x / key_heads, is_spare);
  if (span.count < 1) return;
  const i64 key_place = layout.place(span, key_heads, key_head), place = key_place * GROUP;
  if (is_spare) {
    clear_rows<8>(d_q + key_place * WIDTH, key_heads * WIDTH, span.count, WIDTH), clear_rows<8>(d_k + key_place * WIDTH, key_heads * WIDTH, span.count, WIDTH);
    clear_rows<8>(d_v + place * VALUE_WIDTH, heads * VALUE_WIDTH, span.count, GROUP * VALUE_WIDTH);
    clear_rows<1>(d_g + place, heads, span.count, GROUP), clear_rows<1>(d_beta + place, heads, span.count, GROUP);
    return;
  }

  d_o = span.first(d_o, d_o_strides, key_head * GROUP);
  all_mixing += i64(blockIdx.x) * GROUP, all_strips += i64(blockIdx.x) * (GROUP * VALUE_WIDTH / 8);
  const i64 token_stride = d_o_strides[1], head_stride = d_o_strides[2];
  const auto fetch = [&](int step) {
    if (step < GROUP * SLICES) {
      Stage& stage = shared.stages[step % STAGES];
      copy_bytes<sizeof stage.strips, THREADS>(stage.strips, all_strips + step * (SLICE / 8), threadIdx.x);
      copy_rows<SLICE, THREADS>(SliceTile{stage.d_o}, d_o + step / SLICES * head_stride + step % SLICES * SLICE, token_stride, span.count, threadIdx.x);
      copy_bytes<sizeof(Gates), THREADS>(&stage.gates, &all_mixing[step / SLICES].gates, threadIdx.x);
    }
    commit_copies();
  };
  _Pragma("unroll 1") for (int step = 0; step < STAGES - 1; ++step) {
    if (step == STAGES - 2) copy_bytes<sizeof(Keys), THREADS>(&shared.keys, all_keys + blockIdx.x, threadIdx.x);
    fetch(step);
  }

  const Tile<CHUNK> q{shared.keys.q}, k{shared.keys.k};
  Left all_q[OWN] = {}, all_k[OWN] = {};
  _Pragma("unroll 1") for (int head = 0; head < GROUP; ++head) {
    Block dq[OWN] = {}, k1[OWN] = {}, k2[OWN] = {}, x[2] = {}, z[2] = {};
    float d_last = 0;
    _Pragma("unroll 1") for (int slice = 0; slice < SLICES; ++slice) {
      const int step = head * SLICES + slice;
      Stage& stage = shared.stages[step % STAGES];
      wait_copies<STAGES - 2>();
      __syncthreads();
      if constexpr (STAGES == 2) fetch(step + 1);
      UNROLL for (int strip = 0; strip < SLICE / 16; ++strip) {
        Strip(&pair)[2] = stage.strips[strip];
        const Tile<16> s{pair[0].state}, ds{pair[1].state}, residuals{pair[0].tokens};
        const Left own_d_o = SliceTile{stage.d_o}.left(row, strip), y = Tile<16>{pair[1].tokens}.left_t(0, row), r = residuals.left_t(0, row);
        UNROLL for (int c = 0; c < OWN; ++c) {
          const Right state = s.right(0, OWN * half + c);
          dq[c].add(own_d_o, state), k1[c].add(y, state), k2[c].add(r, ds.right(0, OWN * half + c));
        }
        UNROLL for (int c = 0; c < 2; ++c) {
          const Right others = residuals.right(0, 2 * half + c);
          x[c].add(own_d_o, others), z[c].add(y, others);
        }
      }
      const int token = 8 * warp + own_row();
      Floats<8> y = piece_of_y(stage, warp);
      UNROLL for (int i = 0; i < 8; ++i) y[i] *= stage.gates.beta[token];
      if (token < span.count) store(d_v + (place + token * heads + head) * VALUE_WIDTH + slice * SLICE + 4 * own_col(), y);
      d_last += state_dot(stage);
      if constexpr (STAGES > 2) fetch(step + STAGES - 1);  // Earlier, these copies would delay the products' loads.
    }

    // Asked anew, or the compiler holds all addresses below in registers through the loop above.
    const int warp = own_warp(), row = warp % BLOCKS, half = warp / BLOCKS;
    Stage& stage = shared.stages[(head * SLICES + SLICES - 1) % STAGES];
    const Gates& gates = stage.gates;
    const Tile<CHUNK> xs{stage.squares[0]}, zs{stage.squares[1]};
    const Block beta = by_row(gates.beta + 16 * row), to = by_row(gates.sums + 16 * row);
    if constexpr (SLICES < STAGES - 1) wait_copies<0>();  // For the keys.
    __syncthreads();
    UNROLL for (int c = 0; c < 2; ++c) {
      const int col = 2 * half + c;
      const Block from = by_col(gates.sums + 16 * col), rates = by_col(gates.beta + 16 * col);
      UNROLL for (int i = 0; i < 8; ++i) {
        const int token = 16 * row + Block::row(i), distance = token - 16 * col - Block::col(i);
        const float weight = fast_exp2(to.at[i] - from.at[i]) * rates.at[i];
        if (i / 2 % 3 == 0 && distance == 0 && token < span.count) d_beta[place + token * heads + head] = from_float<BETA>(z[c].at[i]);
        x[c].at[i] = distance >= 0 ? x[c].at[i] * weight * scale : 0.0f;
        z[c].at[i] = distance > 0 ? z[c].at[i] * weight * -beta.at[i] : 0.0f;
      }
      xs.write(row, col, x[c].rounded()), zs.write(row, col, z[c].rounded());
    }
    const Block e = by_row(gates.e + 16 * row), f = by_row(gates.f + 16 * row);
    UNROLL for (int c = 0; c < OWN; ++c) dq[c] = dq[c] * (e * scale), k1[c] = k1[c] * (e * beta * -1.0f), k2[c] = k2[c] * (f * beta);
    const Floats<2> passed_on = row_dots(k2, k, row, OWN * half);
    d_last = lane_reduce<WARP>(Floats<1>{{d_last * gates.e[CHUNK - 1] + passed_on[0] + passed_on[1]}}, Sum())[0];
    if (lane() == 0) shared.d_last[warp] = d_last;
    __syncthreads();

    _Pragma("unroll 1") for (int j = 0; j <= row; ++j) {
      const Left own_x = xs.left(row, j), own_z = zs.left(row, j);
      UNROLL for (int c = 0; c < OWN; ++c) {
        const Right keys = k.right(j, OWN * half + c);
        dq[c].add(own_x, keys), k1[c].add(own_z, keys);
      }
    }
    _Pragma("unroll 1") for (int j = row; j < BLOCKS; ++j) {
      const Left own_x = xs.left_t(j, row), own_z = zs.left_t(j, row);
      UNROLL for (int c = 0; c < OWN; ++c) k2[c].add(own_x, q.right(j, OWN * half + c));
      UNROLL for (int c = 0; c < OWN; ++c) k2[c].add(own_z, k.right(j, OWN * half + c));
    }
    const Floats<2> of_q = lane_reduce<4>(row_dots(dq, q, row, OWN * half), Sum());
    const Floats<2> of_k1 = lane_reduce<4>(row_dots(k1, k, row, OWN * half), Sum());
    const Floats<2> of_k2 = lane_reduce<4>(row_dots(k2, k, row, OWN * half), Sum());
    UNROLL for (int i = 0; i < 2; ++i) {
      const int token = 16 * row + 8 * i + own_row();
      if (own_col() == 0) {
        shared.d_sums[half][token] = of_q[i] + of_k1[i] - of_k2[i];
        shared.along_q[half][token] = of_q[i];
        shared.along_k[half][token] = of_k1[i] + of_k2[i];
      }
    }
    UNROLL for (int c = 0; c < OWN; ++c) k1[c] = k1[c] + k2[c];
    __syncthreads();
    add_gradient(all_q, dq, q, shared.keys.q_factor, shared.along_q, normalized, row, OWN * half);
    add_gradient(all_k, k1, k, shared.keys.k_factor, shared.along_k, normalized, row, OWN * half);

    if (warp == 0) {
      const int token = CHUNK - 2 - 2 * lane();
      const float later = shared.d_sums[0][token + 1] + shared.d_sums[1][token + 1], own = shared.d_sums[0][token] + shared.d_sums[1][token];
      float sum = running_sum(later + own);
      UNROLL for (int i = 0; i < WARPS; ++i) sum += shared.d_last[i];
      if (token < span.count) d_g[place + token * heads + head] = from_float<G>(sum);
      if (token + 1 < span.count) d_g[place + (token + 1) * heads + head] = from_float<G>(sum - own);
    }
  }
  store_gradient(d_q + key_place * WIDTH, key_heads * WIDTH, span.count, all_q, q, row, OWN * half);
  store_gradient(d_k + key_place * WIDTH, key_heads * WIDTH, span.count, all_k, k, row, OWN * half);
}
