// Sums the probabilities of all paths: alpha from the first cell on, and beta back from the last.
//
// Mapping   A block takes one utterance in one direction. Beta is alpha with both axes mirrored.
//           A thread walks down a column, one frame behind its left neighbour, so that a turn of
//           the block computes a diagonal. Wider lattices are cut into strips of THREADS columns.
// Numerics  The sums reach thousands, where fp32 would lose 1e-4 in each of hundreds of turns. So
//           they are kept in fp64, and only the small logarithm of a turn is fp32.

#include "../include/utterance.cuh"

constexpr int AHEAD = 8;  // So many turns' scores are loaded together, which hides their latency.

INLINE double log_add_exp(double a, double b) {
  const float gap = a == b ? 0.0f : fabsf(float(a - b));  // Two infinities have no gap.
  return larger(a, b) + log1pf(expf(-gap));
}

KERNEL loss_lattice(
    const float* __restrict__ scores, const i64* labels, const i64* f_len, const i64* y_len, const i64* ends,
    float* alpha, float* beta, float* losses, i64 rows, int batch, int max_frames, int max_steps, int cols) {
  __shared__ double passed[2][THREADS];
  const int b = blockIdx.x, lane = threadIdx.x;
  const bool mirrored = blockIdx.y;
  if (!check_utterance<true>(b, f_len, y_len, ends, rows, max_frames, max_steps)) return;
  for (int u = lane; u < y_len[b]; u += THREADS) in_range("label", labels[i64(b) * (max_steps - 1) + u], 0, cols - 1);
  const Utterance own(b, f_len[b], y_len[b] + 1, ends, rows, batch, max_frames, max_steps);
  float* sums = mirrored ? beta : alpha;
  const auto cell = [&](int i, int j) {
    return (i64(b) * max_frames + (mirrored ? own.frames - 1 - i : i)) * max_steps + (mirrored ? own.steps - 1 - j : j);
  };

  for (int strip = 0; strip < own.steps; strip += THREADS) {
    const int j = strip + lane, turns = own.frames + smaller(own.steps - strip, THREADS) - 1;
    const auto inside = [&](int i) { return j < own.steps && u32(i) < u32(own.frames); };
    double sum = j == 0 ? 0.0 : -infinity();
    for (int turn = 0; turn < turns; turn += AHEAD) {
      // A move has the score of the cell that it leaves, which for beta is the cell itself.
      float down[AHEAD] = {}, across[AHEAD] = {};
      UNROLL for (int k = 0; k < AHEAD; ++k) {
        const int i = turn + k - lane;
        if (inside(i) && (mirrored || i > 0)) down[k] = scores[2 * cell(i - !mirrored, j)];
        if (inside(i) && j > 0) across[k] = scores[2 * cell(i, j - !mirrored) + 1];
      }
      UNROLL for (int k = 0; k < AHEAD; ++k) {
        const int i = turn + k - lane;
        if (inside(i)) {
          const double left = lane ? passed[k % 2][lane - 1] : j ? sums[cell(i, j - 1)] : -infinity();
          sum = log_add_exp(sum + down[k], left + across[k]);
          passed[1 - k % 2][lane] = sum, sums[cell(i, j)] = sum;
        }
        __syncthreads();
      }
    }
    if (mirrored && j == own.steps - 1) losses[b] = -sum;
  }
}
