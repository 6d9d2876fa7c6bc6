// For each row of a mask: its first True, its last True, and how many it has.
//
// Traffic   One read of the mask, in aligned words of eight flags but for a row's edges.
// Mapping   One warp for each row.
// Requires  The flags of a row are adjacent. A row without a True gets cols, -1 and 0.

KERNEL mask_spans(const u8* mask, int* spans, i64 batch_stride, i64 row_stride, i64 count, int rows, int cols) {
  const int lane = threadIdx.x % WARP;
  const i64 wanted = i64(blockIdx.x) * (THREADS / WARP) + threadIdx.x / WARP;
  const i64 row = smaller(wanted, count - 1);
  const u8* flags = mask + row / rows * batch_stride + row % rows * row_stride;
  const int head = smaller(cols, int(-reinterpret_cast<u64>(flags) % 8)), words = (cols - head) / 8;

  int first = cols, last = -1, seen = 0;
  const auto note = [&](int col, int run) {
    first = smaller(first, col), last = larger(last, col + run - 1), seen += run;
  };
  for (int word = lane; word < words; word += WARP) {
    const int col = head + word * 8;
    const u64 bits = *reinterpret_cast<const u64*>(flags + col);
    if (bits == 0x0101010101010101ull) {
      note(col, 8);
    } else if (bits != 0) {
      for (int i = 0; i < 8; ++i) {
        if (bits >> 8 * i & 0xff) note(col + i, 1);
      }
    }
  }
  const int edge = lane < head ? lane : lane + words * 8;
  if (edge < cols && flags[edge]) note(edge, 1);

  UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) {
    first = smaller(first, __shfl_xor_sync(ALL_LANES, first, distance));
    last = larger(last, __shfl_xor_sync(ALL_LANES, last, distance));
    seen += __shfl_xor_sync(ALL_LANES, seen, distance);
  }
  if (lane == 0 && wanted < count) spans[row] = first, spans[count + row] = last, spans[2 * count + row] = seen;
}
