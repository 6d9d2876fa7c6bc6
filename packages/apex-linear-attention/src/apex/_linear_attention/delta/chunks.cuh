// Where a chunk's tokens lie, and what the kernels hand each other about it.
//
// For a chunk, let G be the running sum of g, e = exp(G), f = exp(G_last - G), and
// D_ij = exp(G_i - G_j) for i >= j, else 0. Vectors scale rows, and `*` is elementwise. Then
//
//     A = (K K^T) * D below the diagonal;  M = inverse(I + A beta) A;  P = scale (Q K^T) * D
//     E = V - e K S;  R = E - M beta E;  O = scale e Q S + P beta R;  S' = e_last S + K^T f beta R
//
// R holds each token's residual, v - k S at its own time. Backward, Y is the gradient of beta R:
//
//     U = P^T dO + f K dS';  Y = U - M^T beta U;  dS = e_last dS' + Q^T scale e dO - K^T e beta Y
//
// No exponent is ever positive, and nothing is divided by beta. Tokens of zeros fill a last chunk.

#include "matrix_units.cuh"

constexpr int CHUNK = 64, BLOCKS = CHUNK / 16, KEY_BLOCKS = WIDTH / 16;
using Piece = Packed<T, 8>;
// Of a tensor [batch, tokens, heads, width], in elements.
using Strides = Array<i64, 3>;

// For each chunk and key head. q and k are normalised, by these factors.
struct alignas(16) Keys {
  T k[CHUNK * WIDTH], q[CHUNK * WIDTH];
  float k_factor[CHUNK], q_factor[CHUNK];
};

// For each chunk and head. `sums` is G in powers of two.
struct alignas(16) Gates { float e[CHUNK], f[CHUNK], beta[CHUNK], sums[CHUNK]; };
struct alignas(16) Mixing {
  T triangles[CHUNK * CHUNK];  // P up to the diagonal, and -M^T above it.
  Gates gates;
};

// For each chunk, head, and 16 columns of v: S^T and R^T, and then dS'^T and Y^T.
struct alignas(16) Strip { T state[16 * WIDTH], tokens[16 * CHUNK]; };

// Some tokens of one row of the batch.
struct Span {
  int row, start, count;

  template <class U> INLINE U* first(U* tensor, const Strides& strides, int head) const {
    return tensor + row * strides[0] + start * strides[1] + head * strides[2];
  }
  INLINE Span chunk(int which) const { return {row, start + which * CHUNK, smaller(count - which * CHUNK, CHUNK)}; }
};

// Each chunk has a *slot* in the arrays above. With bounds, those of sequence i begin at
// bounds[i] / CHUNK + i, which needs no table, and the spare tokens are one more sequence.
struct Layout {
  const int* bounds;
  int sequences, tokens;

  // Bad bounds are refused, but until then they must stay inside the tensors.
  INLINE int bound(int i) const { return i > sequences ? tokens : smaller(larger(bounds[i], 0), tokens); }
  INLINE int first_slot(int i) const { return bounds ? bound(i) / CHUNK + i : i * ceil_div(tokens, CHUNK); }
  INLINE Span sequence(int i) const { return bounds ? Span{0, bound(i), bound(i + 1) - bound(i)} : Span{i, 0, tokens}; }

  // A slot that is not in use has a count below 1.
  INLINE Span chunk(int slot, bool& is_spare) const {
    int low = bounds ? 0 : slot / ceil_div(tokens, CHUNK);
    for (int high = bounds ? sequences : 0; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (first_slot(middle) <= slot) low = middle;
      else high = middle - 1;
    }
    is_spare = low == sequences;
    return sequence(low).chunk(larger(slot - first_slot(low), 0));
  }

  // The place of a span's first token in a contiguous tensor [batch, tokens, heads].
  INLINE i64 place(const Span& span, int heads, int head) const { return (i64(span.row) * tokens + span.start) * heads + head; }
};

// The block clears `cols` elements of each of `rows` rows, N at a time.
template <int N, class U> INLINE void clear_rows(U* first, i64 stride, int rows, int cols) {
  _Pragma("unroll 1") for (int i = threadIdx.x; i < rows * (cols / N); i += THREADS) {
    store(first + i / (cols / N) * stride + i % (cols / N) * N, Floats<N>{});
  }
}

// COPIERS threads start copying BYTES bytes to shared memory.
template <int BYTES, int COPIERS> INLINE void copy_bytes(void* shared, const void* global, int thread) {
  UNROLL for (int at = 0; at < BYTES / 2; at += 8 * COPIERS) {
    if (at + 8 * COPIERS <= BYTES / 2 || at + 8 * thread < BYTES / 2) {
      copy_async<8>(static_cast<T*>(shared) + 8 * thread + at, static_cast<const T*>(global) + 8 * thread + at);
    }
  }
}

// The same for COLS columns of `count` tokens. The tile's other rows become zeros.
template <int COLS, int COPIERS, int PAD> INLINE void copy_rows(Tile<CHUNK, PAD> tile, const T* first, i64 stride, int count, int thread) {
  constexpr int PIECES = COLS / 8;
  UNROLL for (int i = 0; i < CHUNK; i += COPIERS / PIECES) {
    const int row = i + thread / PIECES, place = thread % PIECES;
    if (row < count) copy_async<8>(tile.piece(row, place), first + row * stride + 8 * place);
    else store_packed(tile.piece(row, place), Piece{});
  }
}

// The sum of this lane's value and those of the lanes before it.
INLINE float running_sum(float value) {
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    const float before = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane() >= distance) value += before;
  }
  return value;
}
