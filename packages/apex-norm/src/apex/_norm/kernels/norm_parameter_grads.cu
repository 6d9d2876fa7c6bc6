// Adds up the rows of partial sums that a backward kernel left, into one or two gradients.
//
// Traffic   One read of the partial sums, which are still in L2.
// Mapping   A block takes 32 columns of table blockIdx.y: eight lanes across, the rest down.
// Numerics  fp32 in a fixed order, rounded once.
// Requires  `partials` is [gridDim.y, rows, cols rounded up to 4]; the padding may hold anything.

constexpr int ACROSS = 8, DOWN = THREADS / ACROSS, COLUMNS = 4 * ACROSS, BATCH = 5;

KERNEL norm_parameter_grads(const float* partials, FIRST* first, SECOND* second, int rows, int cols) {
  __shared__ __align__(16) float table[DOWN][COLUMNS];
  const int stride = ceil_div(cols, 4) * 4, across = threadIdx.x % ACROSS * 4, down = threadIdx.x / ACROSS;
  const int start = blockIdx.x * COLUMNS;
  const float* source = partials + i64(blockIdx.y) * rows * stride + start + across;
  Floats<4> sums = {};
  for (int row = down; row < rows && start + across < cols; row += BATCH * DOWN) {
    Floats<4> batch[BATCH] = {};
    UNROLL for (int k = 0; k < BATCH; ++k) {
      if (row + k * DOWN < rows) batch[k] = load<4>(source + i64(row + k * DOWN) * stride);
    }
    UNROLL for (int k = 0; k < BATCH; ++k) {
      UNROLL for (int i = 0; i < 4; ++i) sums[i] += batch[k][i];
    }
  }
  store(&table[down][across], sums);
  __syncthreads();
  const int column = start + threadIdx.x;
  if (threadIdx.x >= COLUMNS || column >= cols) return;
  float sum = 0.0f;
  UNROLL for (int row = 0; row < DOWN; ++row) sum += table[row][threadIdx.x];
  if (blockIdx.y == 0) {
    first[column] = from_float<FIRST>(sum);
  } else {
    second[column] = from_float<SECOND>(sum);
  }
}
