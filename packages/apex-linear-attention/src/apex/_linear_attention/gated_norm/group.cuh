// What both kernels share. ROW_THREADS threads take group blockIdx.y of a token, each CHUNKS vectors
// of it, and go through ITEMS tokens at a time. So a thread keeps its columns, and their weights.

#include "row_reduce.cuh"

constexpr int DOWN = THREADS / ROW_THREADS;
using Vector = Packed<T, VEC>;
using Values = Floats<VEC>;

struct Columns {
  int size;  // Of a group.

  INLINE int within(int chunk) const { return (chunk * ROW_THREADS + threadIdx.x % ROW_THREADS) * VEC; }
  INLINE bool has(int chunk) const { return within(chunk) < size; }
  INLINE int at(int chunk) const { return blockIdx.y * size + within(chunk); }

  // Zeros outside the tensor.
  template <class E> INLINE Packed<E, VEC> read(const E* row, int chunk, bool is_token = true) const {
    return is_token && has(chunk) ? load_packed<VEC>(row + at(chunk)) : Packed<E, VEC>{};
  }
};

struct Gate {
  float value, slope;

  INLINE explicit Gate(float z) {
    const float s = fast_sigmoid(z);
    value = SILU ? z * s : s;
    slope = SILU ? s + value - value * s : s - s * s;
  }
};
