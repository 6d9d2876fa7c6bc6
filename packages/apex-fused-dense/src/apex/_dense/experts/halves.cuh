// The gate and up values of a row of the first layer, and what the gate's kernels make of them.
//
// They are the row's halves, or INTERLEAVED, its even and odd columns. Unless the layer is GATED,
// the whole row is the gate, and up is 1.

#include "../include/gate.cuh"

constexpr int PARTS = GATED ? 2 : 1;

struct Halves { Floats<VEC> gate, up; };

INLINE Halves load_halves(const T* row, int column, int cols) {
  if constexpr (!GATED) {
    Halves halves{load<VEC>(row + column), {}};
    UNROLL for (int i = 0; i < VEC; ++i) halves.up[i] = 1.0f;
    return halves;
  } else if constexpr (INTERLEAVED) {
    const Floats<2 * VEC> both = load<2 * VEC>(row + 2 * column);
    Halves halves;
    UNROLL for (int i = 0; i < VEC; ++i) halves.gate[i] = both[2 * i], halves.up[i] = both[2 * i + 1];
    return halves;
  } else {
    return {load<VEC>(row + column), load<VEC>(row + column + cols)};
  }
}

INLINE void store_halves(T* row, int column, int cols, const Halves& halves) {
  if constexpr (INTERLEAVED) {
    Floats<2 * VEC> both;
    UNROLL for (int i = 0; i < VEC; ++i) both[2 * i] = halves.gate[i], both[2 * i + 1] = halves.up[i];
    store(row + 2 * column, both);
  } else {
    store(row + column, halves.gate);
    if constexpr (GATED) store(row + column + cols, halves.up);
  }
}

INLINE Halves load_biased(const T* row, const T* bias, int column, int cols) {
  Halves halves = load_halves(row, column, cols);
  if constexpr (BIASED) {
    const Halves added = load_halves(bias, column, cols);
    UNROLL for (int i = 0; i < VEC; ++i) halves.gate[i] += added.gate[i], halves.up[i] += GATED ? added.up[i] : 0.0f;
  }
  return halves;
}
