// Each thread stages one element in shared memory, and writes its row's sum, maximum and
// centred sum of squares.

#include "row_reduce.cuh"

KERNEL
#if __CUDA_ARCH__ >= 900
__cluster_dims__(CLUSTER, 1, 1)
#endif
row_statistics(const float* x, float* out) {
  RowReducer<ROW_THREADS, CLUSTER> reducer;
  const int at = blockIdx.x * THREADS + threadIdx.x;
  float* staged = dynamic_shared<float>() + threadIdx.x;
  copy_async<1>(staged, x + at);
  commit_copies();
  wait_copies<0>();
  const float sum = reducer.sum(*staged);
  const float centred = *staged - sum / (ROW_THREADS * CLUSTER);
  out[3 * at] = sum;
  out[3 * at + 1] = reducer.max(*staged);
  out[3 * at + 2] = reducer.sum(centred * centred);
}
