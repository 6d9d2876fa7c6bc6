// y = norm(x) * weight * gate(z), or with GATE_FIRST, norm(x * gate(z)) * weight.
//
// Traffic   One read of x and z, and one write of y.
// Mapping   See group.cuh.
// Numerics  fp32, rounded once.
// Requires  VEC divides `size` and the strides. y is contiguous.

#include "group.cuh"

KERNEL gated_norm_forward(const T* __restrict__ x, const Z* __restrict__ z, const W* weight, Y* __restrict__ y,
                          i64 x_stride, i64 z_stride, i64 tokens, int size, float eps) {
  const Columns columns{size};
  const i64 first = i64(blockIdx.x) * ITEMS * DOWN + threadIdx.x / ROW_THREADS;
  Vector xs[ITEMS][CHUNKS];
  Packed<Z, VEC> zs[ITEMS][CHUNKS];
  UNROLL for (int k = 0; k < ITEMS; ++k) {
    const i64 token = first + k * DOWN;
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      xs[k][c] = columns.read(x + token * x_stride, c, token < tokens);
      zs[k][c] = columns.read(z + token * z_stride, c, token < tokens);
    }
  }
  Values gated[ITEMS][CHUNKS];
  Floats<ITEMS> squares = {};
  UNROLL for (int k = 0; k < ITEMS; ++k) {
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      UNROLL for (int i = 0; i < VEC; ++i) {
        gated[k][c][i] = xs[k][c][i] * Gate(zs[k][c][i]).value;
        const float h = GATE_FIRST ? gated[k][c][i] : xs[k][c][i];
        squares[k] += h * h;
      }
    }
  }
  squares = RowReducer<ROW_THREADS>().sum(squares);
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    const Values gain = unpack(columns.read(weight, c));
    UNROLL for (int k = 0; k < ITEMS; ++k) {
      const i64 token = first + k * DOWN;
      const float scale = fast_rsqrt(squares[k] * fast_reciprocal(size) + eps);
      UNROLL for (int i = 0; i < VEC; ++i) gated[k][c][i] *= scale * gain[i];
      if (token < tokens && columns.has(c)) store(y + token * gridDim.y * size + columns.at(c), gated[k][c]);
    }
  }
}
