// Adds up the rows of partial sums that activation_backward left.
//
// Traffic   One read of the partial sums, which are still in L2.
// Mapping   A block takes eight columns, one 32-byte sector of each row, so that narrow layers
//           spread over many SMs too.
// Numerics  fp32 in a fixed order, rounded once.

constexpr int ACROSS = 8, DOWN = THREADS / ACROSS, BATCH = 8;

KERNEL bias_gradient(const float* partials, T* gradient, int rows, i64 cols) {
  __shared__ float table[THREADS / WARP][ACROSS];
  const i64 column = i64(blockIdx.x) * ACROSS + threadIdx.x % ACROSS;
  float sum = 0.0f;
  for (int row = threadIdx.x / ACROSS; row < rows && column < cols; row += BATCH * DOWN) {
    float batch[BATCH] = {};
    UNROLL for (int k = 0; k < BATCH; ++k) {
      if (row + k * DOWN < rows) batch[k] = partials[(row + k * DOWN) * cols + column];
    }
    UNROLL for (int k = 0; k < BATCH; ++k) sum += batch[k];
  }
  UNROLL for (int lanes = ACROSS; lanes < WARP; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
  if (threadIdx.x % WARP < ACROSS) table[threadIdx.x / WARP][threadIdx.x % WARP] = sum;
  __syncthreads();
  if (threadIdx.x >= ACROSS || column >= cols) return;
  UNROLL for (int warp = 1; warp < THREADS / WARP; ++warp) sum += table[warp][threadIdx.x];
  gradient[column] = from_float<T>(sum);
}
