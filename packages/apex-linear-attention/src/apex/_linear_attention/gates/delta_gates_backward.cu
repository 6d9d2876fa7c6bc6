// The gradients of a and b, and each block's share of those of log_rate and shift.
//
// Traffic   One read of a, b and both results' gradients, and one write of da and db.
// Mapping   A block takes HEADS heads of ROWS tokens.
// Numerics  fp32 in a fixed order, rounded once.
// Requires  Gradients are contiguous, and any may be null. `sums` is [2, gridDim.x, heads rounded up to 4].

#include "gates.cuh"

constexpr int DOWN = THREADS / HEADS;

KERNEL delta_gates_backward(const float* dg, const T* dbeta, const T* a, const T* b, const R* log_rate,
                            const S* shift, T* da, T* db, float* sums, i64 a_stride, i64 b_stride, i64 tokens,
                            int heads) {
  __shared__ float table[2][DOWN][HEADS];
  const int across = threadIdx.x % HEADS, down = threadIdx.x / HEADS, head = blockIdx.y * HEADS + across;
  float of_rate = 0.0f, of_shift = 0.0f;
  UNROLL for (int row = 0; row < ROWS; row += DOWN) {
    const i64 token = i64(blockIdx.x) * ROWS + row + down, at = token * heads + head;
    if (head >= heads || token >= tokens) continue;
    const float x = to_float(a[token * a_stride + head]) + to_float(shift[head]);
    const float scaled = dg ? -expf(to_float(log_rate[head])) * dg[at] : 0.0f, dx = scaled * sigmoid(x);
    of_rate += scaled * softplus(x), of_shift += dx;
    if (da) da[at] = from_float<T>(dx);
    if (db) {
      const float y = to_float(b[token * b_stride + head]);
      db[at] = from_float<T>(dbeta ? to_float(dbeta[at]) * sigmoid(y) * sigmoid(-y) : 0.0f);
    }
  }
  table[0][down][across] = of_rate, table[1][down][across] = of_shift;
  __syncthreads();
  if (!sums || down > 1 || head >= heads) return;
  float sum = 0.0f;
  UNROLL for (int row = 0; row < DOWN; ++row) sum += table[down][row][across];
  sums[(i64(down) * gridDim.x + blockIdx.x) * ceil_div(heads, 4) * 4 + head] = sum;
}
