// What the cross entropy kernels share. For a row x with label y, class weights w and smoothing s:
//
//   loss = hit * (L - x[y]) + spread * sum(w * (L - x)),      L = log(sum(exp(x)))
//   dx   = dloss * (mass * exp(x - L) - hit * onehot(y) - spread * w)
//
// where hit = (1 - s) * w[y], spread = s / cols and mass = hit + spread * sum(w).
// L is kept as a maximum and a logarithm, since their sum would round the logarithm away.
// SMOOTHED says that s > 0, and WEIGHTED that there are class weights too. With CAPPED, x is
// cap * tanh(logit / cap). With ENTROPY, the statistics also give that of the row's softmax, and
// with SQUARES the sum of its squares and the mean of x.

#include "refuse.cuh"
#include "row_reduce.cuh"
#include "row_span.cuh"

struct Target {
  bool ignored;
  int col;      // -1 unless the label is a class.
  float share;  // The row's part in the divisor of a mean.
  float hit, spread, all_weights, cap, inverse_cap;
  const float* weights;

  INLINE Target(i64 label, i64 ignore_index, int cols, float smoothing, const float* weights,
                const float* weight_sum, float cap = 1.0f)
      : cap(cap), inverse_cap(1.0f / cap), weights(weights) {
    ignored = label == ignore_index;
    col = !ignored && u64(label) < u64(cols) ? int(label) : -1;
    share = ignored ? 0.0f : col >= 0 && weights ? weights[col] : 1.0f;
    hit = (1.0f - smoothing) * share;
    spread = SMOOTHED ? smoothing / cols : 0.0f;
    all_weights = WEIGHTED ? *weight_sum : float(cols);
  }

  INLINE void check(i64 label, int cols) const {
    if (!ignored && col < 0) refuse("a label that is not ignored", label, 0, cols - 1);
  }

  INLINE float weight(int at) const { return WEIGHTED ? weights[at] : 1.0f; }
  INLINE float logit(float x) const { return CAPPED ? cap * tanhf(x * inverse_cap) : x; }
};

// One pass over a row: first a thread's part of it, and after `merge` the whole.
struct Statistics {
  float maximum = LOWEST, exponentials = 0.0f, weighted = 0.0f;
  float moment = 0.0f;  // The sum of d * exp(d), where d = x - maximum.
  float squares = 0.0f, total = 0.0f;  // Those of exp(2 * d) and of x.

  INLINE void raise(float candidate) {
    candidate = fmaxf(candidate, maximum);
    const float factor = exp_below(maximum, candidate);
    if constexpr (ENTROPY) moment = factor * moment + factor * exponentials * fmaxf(maximum - candidate, LOWEST);
    if constexpr (SQUARES) squares *= factor * factor;
    exponentials *= factor;
    maximum = candidate;
  }

  INLINE void add(float x, int col, const Target& target) {
    const float exponential = exp_below(x, maximum);
    exponentials += exponential;
    if constexpr (ENTROPY) moment += exponential * fmaxf(x - maximum, LOWEST);
    if constexpr (SQUARES) squares += exponential * exponential, total += x;
    if constexpr (SMOOTHED) weighted += x * target.weight(col);
  }

  INLINE void add_edge(const T* row, int col, const Target& target) {
    const float x = target.logit(to_float(row[col]));
    raise(x);
    add(x, col, target);
  }

  // Adds vectors first, first + STEP and so on, below `end`. `body` points at vector 0.
  template <int STEP>
  INLINE void add_vectors(const T* body, const RowSpan& span, int first, int end, const Target& target) {
    for (; first < end; first += BATCH * STEP) {
      const auto inside = [&](int i) { return i == 0 || first + i * STEP < end; };
      Vector x[BATCH];
      UNROLL for (int i = 0; i < BATCH; ++i) {
        if (inside(i)) x[i] = load_packed<VEC>(body + first * VEC + i * STEP * VEC);
      }
      UNROLL for (int i = 0; i < BATCH; ++i) {
        if (!inside(i)) break;
        Floats<VEC> values;
        UNROLL for (int j = 0; j < VEC; ++j) values[j] = target.logit(x[i][j]);
        float highest = values[0];
        UNROLL for (int j = 1; j < VEC; ++j) highest = fmaxf(highest, values[j]);
        raise(highest);
        UNROLL for (int j = 0; j < VEC; ++j) add(values[j], span.vector_col(first + i * STEP) + j, target);
      }
    }
  }

  template <class Reducer> INLINE void merge(Reducer& reducer) {
    raise(reducer.max(maximum));
    const Floats<2> sums = reducer.sum(Floats<2>{{exponentials, weighted}});
    exponentials = sums[0], weighted = sums[1];
    if constexpr (ENTROPY) moment = reducer.sum(moment);
    if constexpr (SQUARES) {
      const Floats<2> more = reducer.sum(Floats<2>{{squares, total}});
      squares = more[0], total = more[1];
    }
  }

  INLINE float log_sum() const { return logf(exponentials); }
  INLINE float entropy() const { return log_sum() - moment / exponentials; }
  INLINE float log_sum_of_squares() const { return logf(squares / (exponentials * exponentials)); }

  INLINE float loss(float labelled, const Target& target) const {
    if (target.ignored) return 0.0f;
    float result = target.hit * (maximum - labelled + log_sum());
    if constexpr (SMOOTHED) result += target.spread * (target.all_weights * (maximum + log_sum()) - weighted);
    return result;
  }
};

struct Gradient {
  Target target;
  float maximum, log2_sum, mass, hit, spread;

  INLINE Gradient(const Target& target, float maximum, float log_sum, float dloss)
      : target(target), maximum(maximum), log2_sum(log_sum * LOG2_E) {
    hit = dloss * target.hit;
    spread = dloss * target.spread;
    mass = SMOOTHED ? hit + spread * target.all_weights : hit;
  }

  // dx for the N elements from `col` on. An ignored row gets zeros, whatever it holds.
  template <int N> INLINE Floats<N> at(Floats<N> x, int col) const {
    if (target.ignored) return Floats<N>{};
    Floats<N> slope;
    UNROLL for (int i = 0; i < N; ++i) {
      x[i] = target.logit(x[i]);
      slope[i] = 1.0f - (x[i] * target.inverse_cap) * (x[i] * target.inverse_cap);
      x[i] = mass * fast_exp2(fmaf(x[i] - maximum, LOG2_E, -log2_sum));
      if constexpr (SMOOTHED) x[i] -= spread * target.weight(col + i);
    }
    if (u32(target.col - col) < N) {
      UNROLL for (int i = 0; i < N; ++i) x[i] -= col + i == target.col ? hit : 0.0f;
    }
    if constexpr (CAPPED) {
      UNROLL for (int i = 0; i < N; ++i) x[i] *= slope[i];
    }
    return x;
  }
};
