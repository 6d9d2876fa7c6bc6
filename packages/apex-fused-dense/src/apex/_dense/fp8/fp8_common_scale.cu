// One block finds the scale that all rows of a turned matrix share.

#include "common_scale.cuh"

KERNEL fp8_common_scale(const float* own, const float* other, float* common, int count) {
  const float scale = common_scale(own, other, count);
  if (threadIdx.x == 0) *common = scale;
}
