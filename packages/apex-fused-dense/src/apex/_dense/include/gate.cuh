// The gate: activation(alpha * min(gate, limit)) / alpha * (clamp(up, -limit, limit) + offset), in
// which the three numbers count only if it is SHAPED.

#include "activation.cuh"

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
