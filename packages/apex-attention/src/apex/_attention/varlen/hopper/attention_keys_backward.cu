// dk and dv, each summed over a unit's query heads.
//
// Mapping   See pipeline.cuh. The scores are transposed, with a key in each row, so that the weights and their
//           gradients enter the next products from registers. One warpgroup's products run beside the other's
//           exponentials. Starting the next step's scores before these products end is slower.
// Numerics  Those two are rounded to T. All sums are fp32, in a fixed order.
// Requires  sm_90a. dk and dv have a head for each unit.

constexpr int PASS = 2;
#include "scores.cuh"

constexpr int CHANNELS = WIDTH * PARTS / 2;  // Of a warpgroup's results.
constexpr bool EARLY = STEP == 64 && !CAPPED;  // Whether registers allow reading the numbers ahead.

// A number for each of this thread's columns, indexed as its scores are.
struct Numbers {
  Floats<2> pairs[SCORES / 4];

  INLINE void read(const float* all) {
    UNROLL for (int j = 0; j < SCORES / 4; ++j) pairs[j] = load<2>(all + 8 * j + own_column());
  }
  INLINE float operator[](int i) const { return pairs[i / 4][i % 2]; }
};

KERNEL_FOR(1) attention_keys_backward(
    Schedule* schedule, const float* log_sums, const float* all_deltas, int tokens, int head_count, int group_size, int each, int before, int after,
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    const __grid_constant__ TensorMap dout, const __grid_constant__ TensorMap dk, const __grid_constant__ TensorMap dv,
    float scale, float cap) {
  const Heads heads = {head_count, group_size, each};
  run_block(*schedule, heads, {{&k, &v}, {&q, &dout}, {&dk, &dv}}, {log_sums, all_deltas}, tokens, [&](Shared& shared, int group) {
    const int part = group % PARTS, box = group / PARTS * CHANNELS / LINE;
    const Scales scales(scale, cap);
    Ring ring = {shared};
    Tile task;
    for (Turn<BUFFERS> turn; next_task(shared, turn, task); turn.advance()) {
      auto& held = shared.held[turn.stage];
      const Sight sight(task, heads.row(task, part), {before, after});
      const bool is_empty = heads.row(task, part) >= task.end || task.start == task.stop;
      float key_sums[CHANNELS / 2] = {}, value_sums[CHANNELS / 2] = {};
      await(shared.loaded[turn.stage], turn.parity);
      _Pragma("unroll 1") for (Steps steps(task, heads); steps.left > 0; steps.advance()) {
        const int queries = ring.take(), douts = ring.take();
        if (!is_empty && !sight.meets_none(steps.row)) {
          Scores scores, grads;
          Weights weights, weight_grads;
          Numbers logs, deltas;
          start_scores(scores, held[0][part], shared.slots[queries]);
          start_scores(grads, held[1][part], shared.slots[douts]);
          if constexpr (EARLY) logs.read(shared.numbers[queries]);
          wait_products<1>();
          pin(scores);
          // A capped score's slope would take a register of its own, so there the weights come later.
          if constexpr (!EARLY && !CAPPED) logs.read(shared.numbers[queries]);
          UNROLL for (int i = 0; i < SCORES; ++i) scores[i] = CAPPED ? scales.capped(scores[i]) : scales.weight(scores[i], logs[i]);
          if constexpr (EARLY) deltas.read(shared.numbers[douts]);
          sight.hide(scores, steps.row, CAPPED ? -infinity() : 0);
          wait_products<0>();
          pin(grads);
          if constexpr (CAPPED) logs.read(shared.numbers[queries]);
          if constexpr (!EARLY) deltas.read(shared.numbers[douts]);
          UNROLL for (int i = 0; i < SCORES; ++i) {
            const float slope = scales.slope(scores[i]);
            if constexpr (CAPPED) scores[i] = scales.weight(scores[i], logs[i]);
            grads[i] = (grads[i] - deltas[i]) * scores[i] * slope;
          }
          round_scores(weights, scores), round_scores(weight_grads, grads);
          pin(weights), pin(weight_grads);
          start_sums(value_sums, weights, shared.slots[douts], box);
          start_sums(key_sums, weight_grads, shared.slots[queries], box);
          wait_products<0>();
          pin(key_sums), pin(value_sums), pin(weights), pin(weight_grads);
        }
        ring.release(queries), ring.release(douts);
      }
      if constexpr (PARTS == 1) sync_threads(WORKERS);  // The other warpgroup reads these rows too.
      write_result(held[0][part], key_sums, {scale, scale}, box);
      write_result(held[1][part], value_sums, {1, 1}, box);
      hand_over(shared, turn);
    }
  });
}
