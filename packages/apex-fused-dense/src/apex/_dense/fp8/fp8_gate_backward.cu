// The gradients of h = activation(gate) * up, rounded to e4m3 with one scale for a row of both.
//
// Unless they are null, it also writes `dgate` and `dup` themselves, h, and h rounded with `h_scales`.
//
// Traffic   One read of dh, gate and up, one write of each result.
// Mapping   As in fp8_rows.cu.
// Numerics  fp32, rounded to T and then to e4m3.
// Requires  Contiguous dh and h. All that belongs to gate or up has rows `stride` apart. That and `cols` are
//           multiples of 8.

#include "row_reduce.cuh"
#include "../include/activation.cuh"
#include "fp8.cuh"

KERNEL fp8_gate_backward(const T* dh, const T* gate, const T* up, T* dgate, T* dup, u8* gate_bytes, u8* up_bytes,
                         float* scales, T* h, u8* h_bytes, const float* h_scales, i64 stride, int cols) {
  const i64 row = gridDim.x - 1 - blockIdx.x;
  Packed<T, 8> grads[BATCH], gates[BATCH], ups[BATCH];
  UNROLL for (int k = 0; k < BATCH; ++k) {
    const int col = smaller<int>((k * THREADS + threadIdx.x) * 8, cols - 8);
    grads[k] = load_packed<8>(dh + row * cols + col);
    gates[k] = load_packed<8>(gate + row * stride + col), ups[k] = load_packed<8>(up + row * stride + col);
  }
  const float h_scale = h_bytes ? h_scales[row] : 1.0f;
  Largest<T> largest;
  UNROLL for (int k = 0; k < BATCH; ++k) {
    Floats<8> of_gate, of_up, values;
    UNROLL for (int i = 0; i < 8; ++i) {
      const Point point = curve<KIND>(gates[k][i]);
      of_gate[i] = grads[k][i] * (ups[k][i] * point.slope);
      of_up[i] = grads[k][i] * point.value;
      values[i] = point.value * ups[k][i];
    }
    largest.see(gates[k] = pack<T>(of_gate));
    largest.see(ups[k] = pack<T>(of_up));
    const int col = (k * THREADS + threadIdx.x) * 8;
    if (col >= cols) continue;
    if (dgate) store_packed(dgate + row * stride + col, gates[k]), store_packed(dup + row * stride + col, ups[k]);
    if (h) store(h + row * cols + col, values);
    if (h_bytes) store_rounded(h_bytes + row * cols + col, pack<T>(values), h_scale);
  }
  const float scale = scale_for(RowReducer<THREADS>().max(largest.exponent()));
  if (threadIdx.x == 0) scales[row] = scale;
  UNROLL for (int k = 0; k < BATCH; ++k) {
    const int col = (k * THREADS + threadIdx.x) * 8;
    if (col >= cols) continue;
    store_rounded(gate_bytes + row * stride + col, gates[k], scale);
    store_rounded(up_bytes + row * stride + col, ups[k], scale);
  }
}
