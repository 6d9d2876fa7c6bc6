// out = softmax(scores) v within each sequence, and each query's log-sum-exp in powers of two.
//
// Mapping   See pipeline.cuh. A step's scores are multiplied before the last step's weights meet v, so
//           that this product runs beside the exponentials.
// Numerics  Weights are rounded to T for their product, and all sums are fp32. A query that sees nothing
//           gives zeros, and an infinite log-sum-exp.
// Requires  sm_90a. `sinks` may be null.

constexpr int PASS = 0;
#include "scores.cuh"

constexpr bool LAZY = WIDTH > 64;  // Whether it pays to rescale the sums only when a score is far above the earlier ones.

// A softmax of this thread's two rows, so far. A sink is its first score.
struct Softmax {
  static constexpr float LOWEST = -1e38f;
  float top[2], total[2], shrink[2];

  INLINE explicit Softmax(const float* sink) {
    top[0] = top[1] = LOWEST, total[0] = total[1] = 0;
    if (sink == nullptr) return;
    const float score = (*sink > -LOWEST ? -LOWEST : *sink) * LOG2_E;
    if (!(score < LOWEST)) top[0] = top[1] = score, total[0] = total[1] = 0.25f;  // Four threads share a row.
  }

  // Turns scores into weights. Earlier sums must then be multiplied by `shrink`.
  INLINE void add(Scores& scores, const Scales& scales) {
    UNROLL for (int half = 0; half < 2; ++half) {
      float most[2] = {scores[2 * half], scores[2 * half + 1]};
      UNROLL for (int i = 4; i < SCORES; i += 4) {
        UNROLL for (int j = 0; j < 2; ++j) most[j] = fmaxf(most[j], scores[i + 2 * half + j]);
      }
      float high = fmaxf(most[0], most[1]);
      high = fmaxf(high, __shfl_xor_sync(ALL_LANES, high, 1));
      high = fmaxf(top[half], scales.outer * fmaxf(high, __shfl_xor_sync(ALL_LANES, high, 2)));
      if (LAZY && high < top[half] + 4) high = top[half];  // So a weight is at most 16.
      shrink[half] = fast_exp2(top[half] - high), top[half] = high;
      total[half] *= shrink[half];
    }
    UNROLL for (int i = 0; i < SCORES; ++i) {
      scores[i] = scales.weight(scores[i], top[i / 2 % 2]);
      total[i / 2 % 2] += scores[i];
    }
  }
};

KERNEL_FOR(1) attention_forward(
    Schedule* schedule, float* log_sums, const float* sinks, int tokens, int head_count, int group_size, int each, int before, int after,
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    const __grid_constant__ TensorMap out, float scale, float cap) {
  const Heads heads = {head_count, group_size, each};
  run_block(*schedule, heads, {{&q}, {&k, &v}, {&out}}, {}, tokens, [&](Shared& shared, int part) {
    const Scales scales(scale, cap);
    Ring ring = {shared};
    Tile task;
    for (Turn<BUFFERS> turn; next_task(shared, turn, task); turn.advance()) {
      Rows<PART>& held = shared.held[turn.stage][0][part];
      const int head = heads.head(task, part);
      const Sight sight(task, heads.row(task, part), {before, after});
      Softmax softmax(sinks ? sinks + head : nullptr);
      Scores scores;
      Weights weights;
      float sums[WIDTH / 2] = {};
      const auto weigh = [&](int key) {
        pin(scores);
        UNROLL for (float& score : scores) score = scales.capped(score);
        sight.hide(scores, key, -infinity());
        softmax.add(scores, scales);
      };
      const auto finish_sums = [&](int values) {
        wait_products<0>();
        pin(sums), pin(weights);
        ring.release(values);
      };

      await(shared.loaded[turn.stage], turn.parity);
      const int first_keys = ring.take();
      start_scores(scores, held, shared.slots[first_keys]);
      wait_products<0>();
      ring.release(first_keys);
      weigh(task.start);
      round_scores(weights, scores);
      _Pragma("unroll 1") for (int key = task.start + STEP; key < task.stop; key += STEP) {
        const int values = ring.take(), keys = ring.take();
        start_scores(scores, held, shared.slots[keys]);
        start_sums(sums, weights, shared.slots[values]);
        wait_products<1>();
        ring.release(keys);
        weigh(key);
        pin(scores);
        // This ends at once. Without its branch the assembler would wait for the sums before the exponentials.
        await(shared.loaded[turn.stage], turn.parity);
        finish_sums(values);
        round_scores(weights, scores);
        if (!LAZY || __any_sync(ALL_LANES, softmax.shrink[0] != 1 || softmax.shrink[1] != 1)) {
          UNROLL for (int i = 0; i < WIDTH / 2; ++i) sums[i] *= softmax.shrink[i / 2 % 2];
        }
      }
      const int last_values = ring.take();
      start_sums(sums, weights, shared.slots[last_values]);
      finish_sums(last_values);

      float factors[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        const float total = sum_of_row(softmax.total[half]);
        const int row = heads.row(task, part) + own_row() + 8 * half;
        factors[half] = total == 0 ? 0 : fast_reciprocal(total);
        if (row < task.end && own_column() == 0) {
          log_sums[i64(head) * tokens + row] = total == 0 ? infinity() : softmax.top[half] + fast_log2(total);
        }
      }
      write_result(held, sums, factors);
      hand_over(shared, turn);
    }
  });
}
