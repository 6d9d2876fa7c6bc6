// The whole of a matrix, as in turn.cuh. The last tiles come first, since they may still be in L2.

#include "turn.cuh"

KERNEL_FOR(512 / THREADS) fp8_turn(SOURCE_ARRAYS, const float* own, const float* other, const float* common, u8* bytes, float* scales,
                                   SOURCE_NUMBERS, i64 stride, int rows, int height, int cols, u32 strips) {
  const Source<SOURCE> source(SOURCE_ARGUMENTS);
  turn_tile(source, gridDim.x - 1 - blockIdx.x, own, other, COMMON ? *common : 1.0f, bytes, scales, stride, rows, height, cols, strips);
}
