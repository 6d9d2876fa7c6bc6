// The gradients of x and z, and each block's share of that of the weight.
//
// Traffic   One read of dy, x and z, and one write of dx and dz. The norm is computed again.
// Mapping   See group.cuh. The blocks of a group stride through the tokens.
// Numerics  fp32 in a fixed order, rounded once.
// Requires  VEC divides `size` and the strides. dx and dz are contiguous, and `sums` is
//           [gridDim.x, gridDim.y * size rounded up to 4]. Each of the three may be null.

#include "group.cuh"

KERNEL_FOR(512 / THREADS)
gated_norm_backward(const Y* __restrict__ dy, const T* __restrict__ x, const Z* __restrict__ z,
                    const W* weight, T* __restrict__ dx, Z* __restrict__ dz, float* sums, i64 dy_stride,
                    i64 x_stride, i64 z_stride, i64 tokens, int size, float eps) {
  const Columns columns{size};
  const int down = threadIdx.x / ROW_THREADS;
  const i64 width = i64(gridDim.y) * size;
  const float share = fast_reciprocal(size);
  RowReducer<ROW_THREADS> reducer;
  Packed<W, VEC> gains[CHUNKS];
  Values of_gain[CHUNKS] = {};
  UNROLL for (int c = 0; c < CHUNKS; ++c) gains[c] = columns.read(weight, c);

  for (i64 top = i64(blockIdx.x) * ITEMS * DOWN; top < tokens; top += i64(gridDim.x) * ITEMS * DOWN) {
    Packed<Y, VEC> dys[ITEMS][CHUNKS];
    Vector xs[ITEMS][CHUNKS];
    Packed<Z, VEC> zs[ITEMS][CHUNKS];
    UNROLL for (int k = 0; k < ITEMS; ++k) {
      const i64 token = top + k * DOWN + down;
      UNROLL for (int c = 0; c < CHUNKS; ++c) {
        dys[k][c] = columns.read(dy + token * dy_stride, c, token < tokens);
        xs[k][c] = columns.read(x + token * x_stride, c, token < tokens);
        zs[k][c] = columns.read(z + token * z_stride, c, token < tokens);
      }
    }
    UNROLL for (int k = 0; k < ITEMS; ++k) {
      // With h for what is normalised: the sum of its squares, and that of dy * y before scaling.
      Floats<2> totals = {};
      UNROLL for (int c = 0; c < CHUNKS; ++c) {
        UNROLL for (int i = 0; i < VEC; ++i) {
          const float gated = xs[k][c][i] * Gate(zs[k][c][i]).value, h = GATE_FIRST ? gated : xs[k][c][i];
          totals[0] += h * h, totals[1] += dys[k][c][i] * gains[c][i] * gated;
        }
      }
      totals = reducer.sum(totals);
      const float scale = fast_rsqrt(totals[0] * share + eps), pull = totals[1] * share * scale * scale;
      const i64 token = top + k * DOWN + down;
      UNROLL for (int c = 0; c < CHUNKS; ++c) {
        if (token >= tokens || !columns.has(c)) continue;
        Values of_x, of_z;
        UNROLL for (int i = 0; i < VEC; ++i) {
          const Gate gate(zs[k][c][i]);
          const float value = xs[k][c][i], gated = value * gate.value, scaled = dys[k][c][i] * scale;
          const float of_gated = scaled * gains[c][i] - (GATE_FIRST ? gated * pull * scale : 0.0f);
          of_x[i] = of_gated * gate.value - (GATE_FIRST ? 0.0f : value * pull * scale);
          of_z[i] = of_gated * value * gate.slope;
          of_gain[c][i] += scaled * gated;
        }
        if (dx) store(dx + token * width + columns.at(c), of_x);
        if (dz) store(dz + token * width + columns.at(c), of_z);
      }
    }
  }

  if (!sums) return;
  sums += blockIdx.x * ceil_div<i64>(width, 4) * 4;
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    if constexpr (DOWN > 1) {
      __shared__ Values table[CHUNKS][THREADS];
      table[c][threadIdx.x] = of_gain[c];
      __syncthreads();
      for (int row = 1; row < DOWN && down == 0; ++row) {
        of_gain[c] = Sum()(of_gain[c], table[c][row * ROW_THREADS + threadIdx.x]);
      }
    }
    if (down == 0 && columns.has(c)) store(sums + columns.at(c), of_gain[c]);
  }
}
