// Refuses the joint's lengths and offsets if they do not fit. A thread takes one utterance.

#include "../include/utterance.cuh"

KERNEL joint_check(
    const i64* f_len, const i64* g_len, const i64* ends, i64 rows, int batch, int max_frames, int max_steps) {
  const int b = blockIdx.x * THREADS + threadIdx.x;
  if (b < batch) check_utterance<false>(b, f_len, g_len, ends, rows, max_frames, max_steps);
}
