// A model of the instructions in the delta rule's matrix_units.cuh, for emulator.h.

namespace emulator {

struct Factors { float left[16][16], right[8][16]; };  // The right one is transposed.
static thread_local Factors factors[2][32];

}  // namespace emulator

template <bool TRANSPOSE> __attribute__((noinline)) void load_matrices(unsigned (&pairs)[4], const void* row) {
  if (reinterpret_cast<long>(row) % 16) emulator::fault = "a matrix's row is misaligned";
  const auto rows = reinterpret_cast<const unsigned short* const*>(emulator::exchange(row));
  const int own_row = threadIdx.x % 32 / 4, own_col = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    const auto at = [&](int col) -> unsigned { return TRANSPOSE ? rows[8 * i + col][own_row] : rows[8 * i + own_row][col]; };
    pairs[i] = at(own_col) | at(own_col + 1) << 16;
  }
}

template <class T> __attribute__((noinline)) void multiply_matrices(float* sums, const unsigned* left, const unsigned* right) {
  emulator::Factors& all = emulator::factors[emulator::fibers[threadIdx.x].exchanges % 2][threadIdx.x / 32];
  const int row = threadIdx.x % 32 / 4, col = threadIdx.x % 4 * 2;
  const auto value = [](const unsigned* pairs, int i) { return to_float(T{(unsigned short)(pairs[i / 2] >> i % 2 * 16)}); };
  for (int i = 0; i < 8; ++i) all.left[row + i / 2 % 2 * 8][col + i % 2 + i / 4 * 8] = value(left, i);
  for (int i = 0; i < 4; ++i) all.right[row][col + i % 2 + i / 2 * 8] = value(right, i);
  emulator::exchange(0);
  for (int i = 0; i < 4; ++i) {
    const float *a = all.left[row + i / 2 * 8], *b = all.right[col + i % 2];
    float sum = sums[i];
    for (int k = 0; k < 16; ++k) sum += a[k] * b[k];
    sums[i] = sum;
  }
}
