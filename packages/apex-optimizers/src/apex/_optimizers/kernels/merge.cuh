// How the parts of a norm combine: sums of squares, or with MAX_NORM the largest magnitude.

#include "row_reduce.cuh"

struct Merge {
  template <int N> INLINE Floats<N> operator()(Floats<N> a, const Floats<N>& b) const {
    UNROLL for (int i = 0; i < N; ++i) {
      // Magnitudes order as their bits do, with NaN on top, where fmaxf would drop it.
      a[i] = MAX_NORM ? __uint_as_float(larger(__float_as_uint(a[i]), __float_as_uint(b[i])))
                      : a[i] + b[i];
    }
    return a;
  }
};
