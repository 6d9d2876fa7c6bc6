// Refuses a value that is out of range. With a `max_step` from 0 up, each must also exceed the one
// before it by 0 to `max_step`. `name` is a C string.

#include "refuse.cuh"

__device__ u64 spelled[NAME_WORDS];

KERNEL check_range(
    const INDEX* values, i64 count, i64 low, i64 high, i64 max_step, i64 exempts, i64 exempt,
    Array<u64, NAME_WORDS> name) {
  const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (at >= count) return;
  const i64 value = values[at], before = at > 0 && max_step >= 0 ? values[at - 1] : 0;
  if (at > 0 && max_step >= 0 && low <= before && before <= high) {
    low = before, high = before + smaller(high - before, max_step);
  }
  if ((exempts && value == exempt) || (low <= value && value <= high)) return;
  UNROLL for (int i = 0; i < NAME_WORDS; ++i) spelled[i] = name[i];
  refuse(reinterpret_cast<const char*>(spelled), value, low, high);
}
