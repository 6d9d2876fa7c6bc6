// What the focal loss kernels share. With q = sigmoid(z) and tau half of the label smoothing,
//
//   term(z) = q^gamma * (softplus(z) - tau * z)
//
// A negative element adds (1 - alpha) * term(x), and a positive one adds alpha * term(-x).
//
// Mapping   The logits are one run of 16-byte vectors, which may straddle rows, so any number of
//           classes gets wide accesses. A block takes ROUNDS * BATCH * THREADS vectors in a row.
// Numerics  q^gamma is exp(-gamma * softplus(-z)), and the logarithm is a polynomial. That leaves
//           the loss two special functions for each element, whatever gamma is.
// Requires  Contiguous tensors, aligned to 16 bytes.

constexpr int VEC = 16 / sizeof(T);
constexpr u32 WHOLE = (1u << VEC) - 1;
constexpr i64 IGNORED = -2;

struct Term {
  float e, focus, entropy;  // exp(-|z|), q^gamma, and the cross entropy.

  INLINE Term(float z, float gamma, float tau) {
    // A fit of log(1 + e) / e on [0, 1], with a relative error of 3e-7.
    constexpr float FIT[] = {-0.00833649755f, 0.0433708499f, -0.106677904f, 0.176754933f, -0.244704696f, 0.332711867f, -0.499971261f, 0.999999775f};
    e = fast_exp2(-LOG2_E * fabsf(z));
    float ratio = FIT[0];
    UNROLL for (int i = 1; i < 8; ++i) ratio = fmaf(ratio, e, FIT[i]);
    focus = fast_exp2(-LOG2_E * gamma * fmaf(e, ratio, fmaxf(-z, 0.0f)));
    entropy = fmaf(-tau, z, fmaf(e, ratio, fmaxf(z, 0.0f)));
  }
};

// Bit i of `live` says that element i of a vector counts, and that of `positive` how.
struct Roles {
  u32 live = WHOLE, positive = 0;

  // The vector has `count` elements from column `col` of the row that `labels` points at.
  INLINE Roles(const i64* labels, i64 label, int col, int count, int cols, int classes) {
    if (col + VEC <= classes && label != IGNORED && u64(label - col) >= VEC) return;
    const auto below = [](int end) { return (1u << smaller(larger(end, 0), VEC)) - 1; };
    live = 0;
    for (int start = -col;; label = *++labels) {
      if (label != IGNORED) live |= below(start + classes) & ~below(start);
      if (u64(label) < u64(classes) && u32(start + int(label)) < VEC) positive |= 1u << (start + int(label));
      if ((start += cols) >= count) break;
    }
  }

  // `function` of each element's z, times `negative` or `if_positive`, or 0 if it does not count.
  template <class Function>
  INLINE Floats<VEC> apply(Floats<VEC> x, float negative, float if_positive, Function function) const {
    if (positive) {
      UNROLL for (int i = 0; i < VEC; ++i) x[i] = positive >> i & 1 ? -x[i] : x[i];
    }
    UNROLL for (int i = 0; i < VEC; ++i) x[i] = function(x[i]);
    if (positive || live != WHOLE) {
      UNROLL for (int i = 0; i < VEC; ++i) x[i] = live >> i & 1 ? x[i] * (positive >> i & 1 ? if_positive : negative) : 0.0f;
    } else {
      UNROLL for (int i = 0; i < VEC; ++i) x[i] *= negative;
    }
    return x;
  }
};

// Calls visit(place, count, values, roles) for each of this thread's vectors.
template <class Visit>
INLINE void for_each_vector(const T* x, const i64* labels, i64 size, int cols, int classes, Visit visit) {
  constexpr int STEP = THREADS * VEC;
  i64 place = i64(blockIdx.x) * (ROUNDS * BATCH * STEP) + threadIdx.x * VEC;
  const int rows_of_a_step = STEP / cols, cols_of_a_step = STEP % cols;
  int col = place % cols;
  labels += place / cols;
  const auto advance = [&] {
    place += STEP, col += cols_of_a_step, labels += rows_of_a_step;
    if (col >= cols) col -= cols, ++labels;
  };

  int left = ROUNDS * BATCH;
  for (; left && place + (BATCH - 1) * STEP + VEC <= size; left -= BATCH) {
    Packed<T, VEC> values[BATCH];
    const i64 first = place, *rows[BATCH];
    i64 label[BATCH];
    int cols_at[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      values[i] = load_packed<VEC>(x + first + i * STEP), rows[i] = labels, label[i] = *labels, cols_at[i] = col;
      advance();
    }
    UNROLL for (int i = 0; i < BATCH; ++i) {
      visit(first + i * STEP, VEC, unpack(values[i]), Roles(rows[i], label[i], cols_at[i], VEC, cols, classes));
    }
  }
  for (; left && place < size; --left, advance()) {  // The last block's ragged end.
    const int count = smaller(size - place, i64(VEC));
    Floats<VEC> values;
    UNROLL for (int i = 0; i < VEC; ++i) values[i] = i < count ? to_float(x[place + i]) : 0.0f;
    visit(place, count, values, Roles(labels, *labels, col, count, cols, classes));
  }
}

INLINE float divisor(const float* positives) { return *positives == 0.0f ? 1.0f : *positives; }
