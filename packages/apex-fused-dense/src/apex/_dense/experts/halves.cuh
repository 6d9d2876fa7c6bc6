// The gate and up values of a row of the first layer, and what the gate's kernels make of them.
//
// They are the row's halves, or INTERLEAVED, its even and odd columns. The gate is
// activation(alpha * min(gate, limit)) / alpha * (clamp(up, -limit, limit) + offset), in which
// the three numbers count only if it is SHAPED.

#include "../include/activation.cuh"

struct Halves { Floats<VEC> gate, up; };

INLINE Halves load_halves(const T* row, int column, int cols) {
  if constexpr (INTERLEAVED) {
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
    store(row + column + cols, halves.up);
  }
}

INLINE Halves load_biased(const T* row, const T* bias, int column, int cols) {
  Halves halves = load_halves(row, column, cols);
  if constexpr (BIASED) {
    const Halves added = load_halves(bias, column, cols);
    UNROLL for (int i = 0; i < VEC; ++i) halves.gate[i] += added.gate[i], halves.up[i] += added.up[i];
  }
  return halves;
}

// The gate's two factors. A NaN passes the limits, as it does in PyTorch.
struct Factors { Point gate, up; };

struct Gate {
  float limit, alpha, inverse, offset;

  INLINE Factors operator()(float gate, float up) const {
    if constexpr (SHAPED) {
      const bool is_high = gate > limit, is_wide = fabsf(up) > limit;
      const Point point = curve<KIND>(alpha * (is_high ? limit : gate));
      return {{point.value * inverse, is_high ? 0.0f : point.slope},
              {(is_wide ? (up < 0.0f ? -limit : limit) : up) + offset, is_wide ? 0.0f : 1.0f}};
    } else {
      return {curve<KIND>(gate), {up, 1.0f}};
    }
  }
};
