// dq, and for the keys' kernel each query's delta, which is the sum of out * dout.
//
// Mapping   See pipeline.cuh. Computing the scores again here and for the keys takes seven products where
//           one kernel would take five. But it needs no atomic sums, and no passes over an fp32 dq, which
//           take longer than two products unless sequences have thousands of tokens.
// Numerics  The scores' gradients are rounded to T. All sums are fp32, in a fixed order.
// Requires  sm_90a.

constexpr int PASS = 1;
#include "scores.cuh"

// The deltas of this thread's two rows. Both matrices are swizzled alike, so the channels' order is of no matter.
INLINE void find_deltas(float (&deltas)[2], Ring& ring, const Rows<PART>& dout, int part) {
  UNROLL for (int first = 0; first < PARTS * PART; first += STEP) {
    const int slot = ring.take(), offset = part * PART - first;
    if (0 <= offset && offset < STEP) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int row = own_row() + 8 * half;
        float sum = 0;
        UNROLL for (int j = 0; j < 2 * BOXES; ++j) {
          const int channel = (threadIdx.x % 8 ^ j % 2 * 4) * 8;
          const Floats<8> a = load<8>(&dout[j / 2][row][channel]), b = load<8>(&ring.shared.slots[slot][j / 2][offset + row][channel]);
          UNROLL for (int i = 0; i < 8; ++i) sum += a[i] * b[i];
        }
        deltas[half] = sum_of_row(sum);
      }
    }
    ring.release(slot);
  }
}

KERNEL_FOR(1) attention_queries_backward(
    Schedule* schedule, const float* log_sums, float* all_deltas, int tokens, int head_count, int group_size, int each, int before, int after,
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    const __grid_constant__ TensorMap dout, const __grid_constant__ TensorMap out, const __grid_constant__ TensorMap dq,
    float scale, float cap) {
  const Heads heads = {head_count, group_size, each};
  run_block(*schedule, heads, {{&q, &dout}, {&k, &v}, {&dq}, &out}, {}, tokens, [&](Shared& shared, int part) {
    const Scales scales(scale, cap);
    Ring ring = {shared};
    Tile task;
    for (Turn<BUFFERS> turn; next_task(shared, turn, task); turn.advance()) {
      auto& held = shared.held[turn.stage];
      const int row = heads.row(task, part) + own_row();
      const i64 place = i64(heads.head(task, part)) * tokens + row;
      const Sight sight(task, heads.row(task, part), {before, after});
      float logs[2], deltas[2], sums[WIDTH / 2] = {};
      UNROLL for (int half = 0; half < 2; ++half) logs[half] = row + 8 * half < task.end ? log_sums[place + 8 * half] : 0;
      await(shared.loaded[turn.stage], turn.parity);
      find_deltas(deltas, ring, held[1][part], part);
      UNROLL for (int half = 0; half < 2; ++half) {
        if (row + 8 * half < task.end && own_column() == 0) all_deltas[place + 8 * half] = deltas[half];
      }

      int key = task.start;
      _Pragma("unroll 1") do {
        Scores scores, grads;
        Weights weights;
        const int keys = ring.take();
        start_scores(scores, held[0][part], shared.slots[keys]);
        const int values = ring.take();
        start_scores(grads, held[1][part], shared.slots[values]);
        wait_products<1>();
        pin(scores);
        UNROLL for (int i = 0; i < SCORES; ++i) {
          const float score = scales.capped(scores[i]);
          scores[i] = scales.weight(score, logs[i / 2 % 2]) * scales.slope(score);
        }
        sight.hide(scores, key, 0);
        pin(scores);
        wait_products<0>();
        pin(grads);
        ring.release(values);
        UNROLL for (int i = 0; i < SCORES; ++i) scores[i] *= grads[i] - deltas[i / 2 % 2];
        round_scores(weights, scores);
        start_sums(sums, weights, shared.slots[keys]);
        wait_products<0>();
        pin(sums), pin(weights);
        ring.release(keys);
      } while ((key += STEP) < task.stop);
      write_result(held[0][part], sums, {scale, scale});
      hand_over(shared, turn);
    }
  });
}
