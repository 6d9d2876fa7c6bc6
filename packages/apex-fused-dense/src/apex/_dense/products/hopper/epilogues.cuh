// What becomes of eight neighbouring results of the product. The codes are those of plans.py.
//
// Numerics  Each gets the product rounded to T, as a separate kernel would, and rounds once more.

#include "../../include/activation.cuh"

enum { PLAIN, ACTIVATE, GATE, THROUGH_ACTIVATION, THROUGH_GATE };
constexpr int VEC = 8;
constexpr int PRODUCTS = EPILOGUE == GATE ? 2 : 1;
constexpr int SAVED = EPILOGUE == THROUGH_GATE ? 2 : EPILOGUE == THROUGH_ACTIVATION ? 1 : 0;
using Vector = Packed<T, VEC>;

// The activation's input z and its gradient, for the gate and for up, and the output h. Forward
// writes z unless that is null, and backward reads it, and writes h unless that is null.
struct Matrices {
  T *z[2], *dz[2], *h;
};

INLINE void finish(const Matrices& to, i64 at, i64 h_at, const Vector* product, const Vector* z, Floats<VEC>& sums) {
  Floats<VEC> h, dz, dup;
  UNROLL for (int i = 0; i < VEC; ++i) {
    const Point point = curve<KIND>(SAVED ? z[0][i] : product[0][i]);
    if constexpr (EPILOGUE == ACTIVATE) h[i] = point.value;
    if constexpr (EPILOGUE == GATE) h[i] = point.value * product[1][i];
    if constexpr (EPILOGUE == THROUGH_ACTIVATION) {
      h[i] = point.value;
      dz[i] = product[0][i] * point.slope;
      sums[i] += dz[i];
    }
    if constexpr (EPILOGUE == THROUGH_GATE) {
      h[i] = point.value * z[1][i];
      dz[i] = product[0][i] * (z[1][i] * point.slope);
      dup[i] = product[0][i] * point.value;
    }
  }
  if constexpr (SAVED > 0) store_streaming(to.dz[0] + at, pack<T>(dz));
  if constexpr (SAVED > 1) store_streaming(to.dz[1] + at, pack<T>(dup));
  if (SAVED == 0 && to.z[0]) {
    UNROLL for (int part = 0; part < PRODUCTS; ++part) store_streaming(to.z[part] + at, product[part]);
  }
  if (EPILOGUE != PLAIN && (SAVED == 0 || to.h)) store_streaming(to.h + h_at, pack<T>(h));
}
