// What a warpgroup does with a part's scores, [64, STEP], and with its results.
//
// Of such a matrix a thread has two rows, eight apart, and two neighbouring columns of every eight.
// Its value i lies in its row i / 2 % 2.

#include "pipeline.cuh"

constexpr int SCORES = STEP / 2;
using Scores = float[SCORES];
using Weights = u32[SCORES / 2];  // The same, rounded.

INLINE int own_row() { return threadIdx.x % GROUP / WARP * 16 + threadIdx.x % WARP / 4; }
INLINE int own_column() { return threadIdx.x % 4 * 2; }

INLINE float sum_of_row(float value) {
  value += __shfl_xor_sync(ALL_LANES, value, 1);
  return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

// Starts scores = held @ the transpose of passing, as one batch.
INLINE void start_scores(Scores& scores, const Rows<PART>& held, const Rows<STEP>& passing) {
  const u64 left = describe_factor(shared_address(held)), right = describe_factor(shared_address(passing));
  begin_products();
  multiply_shared<T, STEP, false>(scores, left, right);
  UNROLL for (int k = 1; k < WIDTH / 16; ++k) {
    multiply_shared<T, STEP, true>(scores, left + k / 4 * PART * 8 + k % 4 * 2, right + k / 4 * STEP * 8 + k % 4 * 2);
  }
  commit_products();
}

// Starts sums += weights @ the 2 N channels of passing from `box` on, as one batch.
template <int N> INLINE void start_sums(float (&sums)[N], Weights& weights, const Rows<STEP>& passing, int box = 0) {
  constexpr int COLS = smaller(2 * N, 128);
  const u64 right = describe_factor(shared_address(passing[box]), STEP);
  pin(weights), pin(sums);
  begin_products();
  UNROLL for (int k = 0; k < STEP / 16; ++k) {
    UNROLL for (int col = 0; col < 2 * N; col += COLS) {
      multiply_registers<T, COLS>(sums + col / 2, weights + 4 * k, right + col / LINE * STEP * 8 + k * 128);
    }
  }
  commit_products();
}

INLINE void round_scores(Weights& weights, const Scores& scores) {
  UNROLL for (int i = 0; i < SCORES / 2; ++i) weights[i] = pack_pair<T>(scores[2 * i], scores[2 * i + 1]);
}

// Turns a product of q and k into a score in powers of two: `outer` times it, or if CAPPED times tanh(`inner` times it).
struct Scales {
  float inner, outer;

  INLINE Scales(float scale, float cap) : inner(CAPPED ? 2 * LOG2_E * scale / cap : 0), outer(LOG2_E * (CAPPED ? cap : scale)) {}
  INLINE float capped(float product) const {
    return CAPPED ? 1 - 2 * fast_reciprocal(1 + fast_exp2(inner * product)) : product;
  }
  // The score is rounded as the row's greatest one was, so that a huge one still has the weight 1.
  INLINE float weight(float score, float top) const {
    return fast_exp2(CAPPED ? fmaf(score, outer, -top) : __fmul_rn(score, outer) - top);
  }
  INLINE float slope(float score) const { return CAPPED ? fmaxf(1 - score * score, 0) : 1; }  // Zero for a hidden score.
};

// Which of a step's others the rows of a part meet.
struct Sight {
  int from, to, stop;  // The part's first row meets those from `from` to before `to`, and each next row's lie one further.

  INLINE Sight(const Tile& task, int row, Reach reach)
      : from(row + task.shift - reach.before), to(row + task.shift + reach.after + 1), stop(task.stop) {}

  INLINE bool meets_all(int other) const { return other >= from + PART - 1 && other + STEP <= smaller(to, stop); }
  INLINE bool meets_none(int other) const { return other + STEP <= from || other >= to + PART - 1; }

  // A bit for each of this thread's columns before `column`.
  static INLINE u32 columns_before(int column) {
    const int past = larger(smaller(column, STEP) - own_column(), 0);
    return u32((u64(1) << (past / 8 * 2 + smaller(past % 8, 2))) - 1);
  }

  INLINE void hide(Scores& scores, int other, float blank) const {
    if (meets_all(other)) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = own_row() + 8 * half;
      const u32 seen = columns_before(smaller(to + row, stop) - other) & ~columns_before(from + row - other);
      UNROLL for (int j = 0; j < SCORES / 2; ++j) {
        if (!(seen & 1u << j)) scores[j / 2 * 4 + 2 * half + j % 2] = blank;
      }
    }
  }
};

// Writes sums, times a factor for each of this thread's rows, to the channels of `target` from `box` on.
template <int N> INLINE void write_result(Rows<PART>& target, const float (&sums)[N], const float (&factors)[2], int box = 0) {
  const int lane = threadIdx.x % WARP, row = threadIdx.x % GROUP / WARP * 16 + lane % 16;
  const u32 line = shared_address(target[box][row]) + (lane / 16 ^ lane % 8) * 16;
  UNROLL for (int j = 0; j < N / 8; ++j) {
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<T>(sums[8 * j + 2 * i] * factors[i % 2], sums[8 * j + 2 * i + 1] * factors[i % 2]);
    store_matrices((line ^ j % 4 * 32) + j / 4 * sizeof(target[0]), pairs);
  }
}

INLINE void hand_over(Shared& shared, Turn<BUFFERS> turn) {
  publish_to_products();
  arrive(shared.written[turn.stage]);
}
