// h = activation(gate) * up, rounded to e4m3 with a scale for each row. `h` itself may be null.
//
// Traffic   One read of gate and of up, one write of each result.
// Mapping   As in fp8_rows.cu.
// Numerics  fp32, rounded to T and then to e4m3.
// Requires  Contiguous results, and `stride` and `cols` multiples of 8.

#include "row_reduce.cuh"
#include "../include/activation.cuh"
#include "fp8.cuh"

KERNEL fp8_gate_forward(const T* gate, const T* up, T* h, u8* bytes, float* scales, i64 stride, int cols) {
  const i64 row = gridDim.x - 1 - blockIdx.x;
  Packed<T, 8> gates[BATCH], ups[BATCH], results[BATCH];
  UNROLL for (int k = 0; k < BATCH; ++k) {
    const i64 at = row * stride + smaller<int>((k * THREADS + threadIdx.x) * 8, cols - 8);
    gates[k] = load_packed<8>(gate + at), ups[k] = load_packed<8>(up + at);
  }
  Largest<T> largest;
  UNROLL for (int k = 0; k < BATCH; ++k) {
    Floats<8> values;
    UNROLL for (int i = 0; i < 8; ++i) values[i] = curve<KIND>(gates[k][i]).value * ups[k][i];
    largest.see(results[k] = pack<T>(values));
    const int col = (k * THREADS + threadIdx.x) * 8;
    if (h && col < cols) store_packed(h + row * cols + col, results[k]);
  }
  const float scale = scale_for(RowReducer<THREADS>().max(largest.exponent()));
  if (threadIdx.x == 0) scales[row] = scale;
  UNROLL for (int k = 0; k < BATCH; ++k) {
    const int col = (k * THREADS + threadIdx.x) * 8;
    if (col < cols) store_rounded(bytes + row * cols + col, results[k], scale);
  }
}
