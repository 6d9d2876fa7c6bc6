// Adds up the rows of partial sums that a backward kernel left, into one or two gradients.
//
// Traffic   One read of the partial sums, which are still in L2.
// Mapping   A block takes COLUMNS columns of table blockIdx.y, four to a thread, and all its rows.
// Numerics  fp32 in a fixed order, rounded once.
// Requires  `partials` is [gridDim.y, rows, cols rounded up to 4]; the padding may hold anything.

constexpr int ACROSS = COLUMNS / 4, DOWN = THREADS / ACROSS, WARPS = THREADS / WARP, BATCH = 3;

KERNEL column_sums(const float* partials, FIRST* first, SECOND* second, int rows, int cols) {
  __shared__ __align__(16) float table[WARPS][COLUMNS];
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
  UNROLL for (int distance = ACROSS; distance < WARP; distance *= 2) {
    UNROLL for (int i = 0; i < 4; ++i) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
  }
  if (threadIdx.x % WARP < ACROSS) store(&table[threadIdx.x / WARP][across], sums);
  __syncthreads();
  const int column = start + threadIdx.x;
  if (threadIdx.x >= COLUMNS || column >= cols) return;
  float sum = 0.0f;
  UNROLL for (int row = 0; row < WARPS; ++row) sum += table[row][threadIdx.x];
  if (blockIdx.y == 0) {
    first[column] = from_float<FIRST>(sum);
  } else {
    second[column] = from_float<SECOND>(sum);
  }
}
