// What the two kernels of a branch share.
//
// ROW_THREADS threads share a row, VECS vectors each, and a block holds GROUPS rows at a time. The
// rows fall into samples of `per_sample`. A gate, weight or bias has one row for each sample, `step`
// elements apart, which is 0 for one that all samples share.

#include "draws.cuh"
#include "row_reduce.cuh"

constexpr int GROUPS = THREADS / ROW_THREADS;
constexpr int SPAN = ROW_THREADS * VECS * VEC;
static_assert(VEC == 4 || VEC == 8, "");

using Vector = Floats<VEC>;

INLINE int group() { return GROUPS > 1 ? threadIdx.x / ROW_THREADS : 0; }
INLINE int column(int v) { return (v * ROW_THREADS + threadIdx.x % ROW_THREADS) * VEC; }

struct Dropout {
  u32 low_seed, high_seed, threshold;
  float scale;

  INLINE Dropout(const i64* seed, u32 threshold, float scale)
      : low_seed(DROPOUT ? seed[0] : 0), high_seed(DROPOUT ? seed[1] : 0), threshold(threshold), scale(scale) {}

  // `at` is the index of the first value. Eight elements share a place, whatever VEC is.
  INLINE Vector operator()(Vector values, i64 at) const {
    if (!DROPOUT) return values;
    constexpr u32 FOUR_STEPS = next_draw(next_draw(next_draw(next_draw(1))));
    u32 draw = first_draw(at >> 3, low_seed, high_seed);
    if (VEC == 4 && at & 4) draw *= FOUR_STEPS;
    UNROLL for (int i = 0; i < VEC; ++i) {
      values[i] *= draw > threshold ? scale : 0.0f;
      draw = next_draw(draw);
    }
    return values;
  }
};

INLINE Vector times(Vector a, const Vector& b) {
  UNROLL for (int i = 0; i < VEC; ++i) a[i] *= b[i];
  return a;
}

// The factor on the normalized value.
INLINE Vector gain(const W* weight) {
  Vector values = HAS_WEIGHT ? load<VEC>(weight) : Vector{};
  UNROLL for (int i = 0; i < VEC; ++i) values[i] += !HAS_WEIGHT || ZERO_CENTERED ? 1.0f : 0.0f;
  return values;
}

// Takes the row's mean off a CENTERED `h`, whose vectors beyond the row are zero and stay so.
INLINE void center(Vector (&h)[VECS], int cols, RowReducer<ROW_THREADS>& reducer) {
  if (!CENTERED) return;
  float sum = 0.0f;
  UNROLL for (int v = 0; v < VECS; ++v) {
    UNROLL for (int i = 0; i < VEC; ++i) sum += h[v][i];
  }
  const float mean = reducer.sum(sum) / cols;
  UNROLL for (int v = 0; v < VECS; ++v) {
    UNROLL for (int i = 0; i < VEC; ++i) h[v][i] -= column(v) < cols ? mean : 0.0f;
  }
}
