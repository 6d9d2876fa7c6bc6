// The matrix instructions of Ampere and newer, on blocks of 16 x 16 that a warp holds together.
//
// A block is four matrices of 8 x 8. Of each, a lane has two neighbours: those in `own_row()` from
// `own_col()` on.

#include "matrix_instructions.cuh"

INLINE int lane() { return threadIdx.x % WARP; }
// The shuffle shows the compiler that a branch on it splits no warp.
INLINE int own_warp() { return __shfl_sync(ALL_LANES, threadIdx.x, 0) % THREADS / WARP; }
INLINE int own_row() { return lane() / 4; }
INLINE int own_col() { return lane() % 4 * 2; }

// The factors of a product. Both have their matrices in the order of a `Block`, but a right one has
// each of them transposed.
struct Left { u32 pair[4]; };
struct Right { u32 pair[4]; };

INLINE Right transposed(const Left& x) { return {{x.pair[0], x.pair[2], x.pair[1], x.pair[3]}}; }

// A block in fp32. Its matrices are the upper left, lower left, upper right and lower right one.
struct Block {
  float at[8];

  static INLINE int row(int i) { return own_row() + i / 2 % 2 * 8; }
  static INLINE int col(int i) { return own_col() + i % 2 + i / 4 * 8; }

  INLINE void add(const Left& left, const Right& right) {
    multiply_matrices<T>(at, left.pair, right.pair);
    multiply_matrices<T>(at + 4, left.pair, right.pair + 2);
  }

  INLINE Left rounded() const {
    Left x;
    UNROLL for (int i = 0; i < 4; ++i) x.pair[i] = pack_pair<T>(at[2 * i], at[2 * i + 1]);
    return x;
  }

  INLINE Block operator*(const Block& other) const {
    Block x;
    UNROLL for (int i = 0; i < 8; ++i) x.at[i] = at[i] * other.at[i];
    return x;
  }

  INLINE Block operator*(float factor) const {
    Block x;
    UNROLL for (int i = 0; i < 8; ++i) x.at[i] = at[i] * factor;
    return x;
  }

  INLINE Block operator+(const Block& other) const {
    Block x;
    UNROLL for (int i = 0; i < 8; ++i) x.at[i] = at[i] + other.at[i];
    return x;
  }
};

INLINE Block widened(const Left& x) {
  Block block;
  UNROLL for (int i = 0; i < 8; ++i) block.at[i] = unpack_pair<T>(x.pair[i / 2], i % 2);
  return block;
}

// A block as the sum of two in T.
struct Split {
  Left high, low;
  INLINE explicit Split(const Block& x) : high(x.rounded()), low((x + widened(high) * -1.0f).rounded()) {}
  INLINE void add_product_to(Block& sum, const Right& right) const { sum.add(low, right), sum.add(high, right); }
};

// A block with one of 16 values in each column, or in each row.
INLINE Block by_col(const float* values) {
  const Floats<2> low = load<2>(values + own_col()), high = load<2>(values + own_col() + 8);
  return {{low[0], low[1], low[0], low[1], high[0], high[1], high[0], high[1]}};
}

INLINE Block by_row(const float* values) {
  const float low = values[own_row()], high = values[own_row() + 8];
  return {{low, low, high, high, low, low, high, high}};
}

// Which elements of a block on a tile's diagonal are read. The others become zeros.
enum Part { WHOLE, LOWER, STRICTLY_UPPER };

// A matrix of T that is stored as columns of 16-byte *pieces*, so that no bank serves two rows of an
// 8 x 8 matrix. With a PAD, the same holds for the pieces of a row. Rows and columns of blocks
// count in sixteens.
template <int ROWS, int PAD = 0> struct Tile {
  static constexpr int PITCH = 8 * (ROWS + PAD);
  T* start;

  INLINE T* piece(int row, int place) const { return start + place * PITCH + row * 8; }
  INLINE T* element(int row, int col) const { return piece(row, col / 8) + col % 8; }

  template <Part PART = WHOLE> INLINE Left left(int row, int col) const { return read<Left, false, false, PART>(row, col); }
  template <Part PART = WHOLE> INLINE Right right(int row, int col) const { return read<Right, true, false, PART>(row, col); }
  // The transposes of that block.
  template <Part PART = WHOLE> INLINE Left left_t(int row, int col) const { return read<Left, true, true, PART>(row, col); }
  template <Part PART = WHOLE> INLINE Right right_t(int row, int col) const { return read<Right, false, true, PART>(row, col); }

  INLINE void write(int row, int col, const Left& x) const {
    u32* first = reinterpret_cast<u32*>(piece(16 * row, 2 * col)) + lane();
    UNROLL for (int i = 0; i < 4; ++i) first[i % 2 * 32 + i / 2 * (PITCH / 2)] = x.pair[i];
  }

 private:
  // ACROSS: the second matrix lies beside the first, and not below it.
  template <class Factor, bool TRANSPOSE, bool ACROSS, Part PART> INLINE Factor read(int row, int col) const {
    const int odd = lane() / 8 % 2, late = lane() / 16;
    Factor x;
    load_matrices<TRANSPOSE>(x.pair, piece(lane() % 8 + 8 * (ACROSS ? late : odd), ACROSS ? odd : late) + col * 2 * PITCH + row * 128);
    if (PART != WHOLE && row == col) {
      const int depth = TRANSPOSE ? own_col() - own_row() : own_row() - own_col();
      const u32 lower = (depth >= 0 ? 0xffffu : 0) | (depth + (TRANSPOSE ? 1 : -1) >= 0 ? 0xffff0000u : 0);
      const u32 kept = PART == LOWER ? lower : ~lower;
      x.pair[0] &= kept, x.pair[3] &= kept, x.pair[(PART == LOWER) == ACROSS ? 1 : 2] = 0;
    }
    return x;
  }
};
