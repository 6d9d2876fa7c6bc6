// Rounds up to SLOTS tensors of type S to T in one launch: a block's parameters under autocast.
//
// Mapping   Tensor i takes the blocks from starts[i] on, each of THREADS * BATCH * 4 elements.
//           An unused slot starts past the grid.
// Requires  Contiguous tensors on 16-byte boundaries.

KERNEL cast_parameters(Array<const S*, SLOTS> sources, Array<T*, SLOTS> targets, Array<i64, SLOTS> sizes,
                       Array<u32, SLOTS> starts) {
  const S* source = sources[0];
  T* target = targets[0];
  i64 size = sizes[0];
  u32 block = blockIdx.x;
  UNROLL for (int i = 1; i < SLOTS; ++i) {
    if (blockIdx.x >= starts[i]) source = sources[i], target = targets[i], size = sizes[i], block = blockIdx.x - starts[i];
  }
  const i64 first = (i64(block) * BATCH * THREADS + threadIdx.x) * 4;
  Floats<4> values[BATCH] = {};
  UNROLL for (int k = 0; k < BATCH; ++k) {
    const i64 at = first + k * THREADS * 4;
    if (at + 4 <= size) values[k] = load<4>(source + at);
  }
  UNROLL for (int k = 0; k < BATCH; ++k) {
    const i64 at = first + k * THREADS * 4;
    if (at + 4 <= size) store(target + at, values[k]);
  }
  if (block == 0 && threadIdx.x < size % 4) {
    const i64 at = size - 1 - threadIdx.x;
    target[at] = from_float<T>(to_float(source[at]));
  }
}
