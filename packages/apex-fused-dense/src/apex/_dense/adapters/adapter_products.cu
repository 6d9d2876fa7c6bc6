// For up to SLOTS adapters, partial sums of dz [rows, cols] @ b [cols, RANK] and of dz.T @ low [rows, RANK].
//
// Traffic   One read of dz. The partial sums add about a quarter to that at rank 16, and stay in L2.
// Mapping   A block takes a strip of 256 columns and `chunk` rows, 64 at a time. For the first product
//           a warp takes 16 of those rows, and for the second 64 of the columns. Slot i has the strips
//           from starts[i] on, and an unused one starts past the last.
// Results   `by_strip` is [strips, rows, RANK], and `by_chunk` is [chunks, 256 * strips, RANK].
// Requires  sm_80. Every pointer, stride, `cols` and RANK aligned to 16 bytes.

#include "matrix_instructions.cuh"

constexpr int STEP = 64, STRIP = 256, VEC = 8, PADDED = ceil_div(RANK, 16) * 16;
static_assert(THREADS == 4 * WARP, "");

// The padding puts eight rows into different banks.
template <int ROWS, int COLS> struct Matrix {
  T at[ROWS][COLS + VEC];

  // Starts a copy, with zeros beyond `rows` and `cols`.
  INLINE void fetch(const T* source, i64 stride, int rows, int cols) {
    UNROLL for (int i = 0; i < ROWS * COLS / VEC / THREADS; ++i) {
      const int place = i * THREADS + threadIdx.x, row = place / (COLS / VEC), col = place % (COLS / VEC) * VEC;
      if (row < rows && col < cols) {
        copy_async<VEC>(&at[row][col], source + row * stride + col);
      } else {
        store_packed(&at[row][col], Packed<T, VEC>{});
      }
    }
  }

  template <bool TRANSPOSE> INLINE void read(u32 (&pairs)[4], int row, int col) const {
    load_matrices<TRANSPOSE>(pairs, &at[row + threadIdx.x % 16][col + threadIdx.x % WARP / 16 * VEC]);
  }
};

struct Shared {
  Matrix<STEP, STRIP> dz[2];
  Matrix<STEP, PADDED> low[2];
  Matrix<STRIP, PADDED> b;
};

// A warp's 16 rows of a product.
struct Sums {
  float at[PADDED / 8][4] = {};

  template <int ROWS> INLINE void add(const u32 (&left)[4], const Matrix<ROWS, PADDED>& right, int row) {
    UNROLL for (int col = 0; col < PADDED; col += 16) {
      u32 pairs[4];
      right.template read<true>(pairs, row, col);
      UNROLL for (int i = 0; i < 2; ++i) multiply_matrices<T>(at[col / 8 + i], left, pairs + 2 * i);
    }
  }

  INLINE void write(float* target, int rows) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + threadIdx.x % WARP / 4;
      UNROLL for (int i = 0; i < RANK / 8 && row < rows; ++i) {
        store(target + row * RANK + 8 * i + threadIdx.x % 4 * 2, Floats<2>{{at[i][2 * half], at[i][2 * half + 1]}});
      }
    }
  }
};

KERNEL adapter_products(Array<const T*, SLOTS> dzs, Array<const T*, SLOTS> bs, Array<const T*, SLOTS> lows, float* by_strip,
                        float* by_chunk, Array<int, SLOTS> widths, Array<int, SLOTS> strides, Array<int, SLOTS> starts,
                        int low_stride, int strips, int rows, int chunk) {
  Shared& shared = *dynamic_shared<Shared>();
  const int strip = blockIdx.x % strips, warp = threadIdx.x / WARP;
  const int group = (gridDim.x - 1 - blockIdx.x) / strips;  // The last rows are still in L2.
  const T *dz, *b, *low;
  int col, cols, stride;
  UNROLL for (int i = 0; i < SLOTS; ++i) {
    if (i == 0 || strip >= starts[i]) dz = dzs[i], b = bs[i], low = lows[i], col = (strip - starts[i]) * STRIP, cols = widths[i], stride = strides[i];
  }
  const int first = group * chunk, end = smaller(first + chunk, rows);
  const auto fetch = [&](int row, int side) {
    if (row < end) {
      shared.dz[side].fetch(dz + i64(row) * stride + col, stride, end - row, cols - col);
      shared.low[side].fetch(low + i64(row) * low_stride, low_stride, end - row, RANK);
    }
    commit_copies();
  };
  shared.b.fetch(b + i64(col) * RANK, RANK, cols - col, RANK);
  fetch(first, 0);
  fetch(first + STEP, 1);
  Sums of_b[STRIP / 4 / 16];
  for (int row = first, side = 0; row < end; row += STEP, side ^= 1) {
    wait_copies<1>();
    __syncthreads();
    Sums of_low;
    u32 pairs[4];
    UNROLL for (int k = 0; k < STRIP; k += 16) {
      shared.dz[side].read<false>(pairs, 16 * warp, k);
      of_low.add(pairs, shared.b, k);
    }
    UNROLL for (int k = 0; k < STEP; k += 16) {
      UNROLL for (int i = 0; i < STRIP / 4 / 16; ++i) {
        shared.dz[side].read<true>(pairs, k, STRIP / 4 * warp + 16 * i);
        of_b[i].add({pairs[0], pairs[2], pairs[1], pairs[3]}, shared.low[side], k);
      }
    }
    __syncthreads();
    fetch(row + 2 * STEP, side);
    of_low.write(by_strip + (i64(strip) * rows + row + 16 * warp) * RANK, end - row - 16 * warp);
  }
  UNROLL for (int i = 0; i < STRIP / 4 / 16; ++i) {
    of_b[i].write(by_chunk + ((i64(group) * strips + strip) * STRIP + STRIP / 4 * warp + 16 * i) * RANK, 16);
  }
}
