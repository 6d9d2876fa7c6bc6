// The gradient of x, and each block's share of those of the taps and the bias.
//
// Traffic   One read of x and dy, and one write of dx. The sum before SiLU is computed again.
// Mapping   See run.cuh. A token's gradient needs the HALO tokens after it, so runs overlap by those.
// Numerics  fp32 in a fixed order, rounded once.
// Requires  VEC divides `channels` and both strides. dx is contiguous, or null. With TRAINS, either
//           table of sums may be null, or has a row for each block down, rounded up to 4 columns.

#include "run.cuh"

constexpr int OWN = STEPS - HALO;

KERNEL causal_conv_backward(const T* __restrict__ dy, const T* __restrict__ x, const W* weight, const W* bias,
                            const int* bounds, T* __restrict__ dx, float* weight_sums, float* bias_sums,
                            i64 dy_stride, i64 stride, int sequences, int tokens, int length, int channels) {
  const int across = ceil_div(channels, WARP * VEC), down = blockIdx.x / across;
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int left = blockIdx.x % across * WARP * VEC, channel = left + lane * VEC;
  const int start = (down * WARPS + warp) * OWN;
  Values sums[WIDTH + 1] = {};  // The bias's come last.

  if (channel < channels && start < tokens) {
    x += channel, dy += channel;
    const Run run(start, bounds, sequences, tokens, length);
    Vector next_x[GROUP], next_dy[GROUP];
    UNROLL for (int k = 0; k < GROUP; ++k) next_x[k] = run.read(x, stride, k), next_dy[k] = run.read(dy, dy_stride, k);
    Window window(weight, bias, channel);
    window.fill(run, x, stride);
    Values pending[WIDTH] = {};  // The gradients so far of the window's inputs.
    _Pragma("unroll 1") for (int first = 0; first < STEPS; first += GROUP) {
      UNROLL for (int k = 0; k < GROUP; ++k) {
        const int step = first + k;
        window.push(next_x[k], run.begins_at(step));
        Values dz = unpack(next_dy[k]);
        next_x[k] = run.read(x, stride, step + GROUP), next_dy[k] = run.read(dy, dy_stride, step + GROUP);
        if constexpr (SILU) {
          const Values z = window.sum();
          UNROLL for (int i = 0; i < VEC; ++i) {
            const float s = fast_sigmoid(z[i]);
            dz[i] *= s + s * (z[i] - z[i] * s);
          }
        }
        UNROLL for (int j = 0; j < WIDTH; ++j) {
          pending[j] = j < HALO ? pending[j + 1] : Values{};
          if (HALO - j <= window.depth) {
            UNROLL for (int i = 0; i < VEC; ++i) pending[j][i] += window.taps[j][i] * dz[i];
          }
        }
        if (TRAINS && step < OWN) {
          UNROLL for (int i = 0; i < VEC; ++i) {
            UNROLL for (int j = 0; j < WIDTH; ++j) sums[j][i] += dz[i] * window.inputs[j][i];
            sums[WIDTH][i] += dz[i];
          }
        }
        const int done = start + step - HALO;
        if (dx && step >= HALO && done < tokens) store(dx + i64(done) * channels + channel, pending[0]);
      }
    }
  }

  if constexpr (TRAINS) {
    __shared__ __align__(16) float table[WARPS][WIDTH + 1][WARP * VEC];
    UNROLL for (int j = 0; j <= WIDTH; ++j) store(&table[warp][j][lane * VEC], sums[j]);
    __syncthreads();
    for (int at = threadIdx.x; at < WARP * VEC && left + at < channels; at += THREADS) {
      UNROLL for (int j = 0; j <= WIDTH; ++j) {
        float sum = 0.0f;
        UNROLL for (int w = 0; w < WARPS; ++w) sum += table[w][j][at];
        float* const into = j < WIDTH ? weight_sums : bias_sums;
        const i64 each = j < WIDTH ? WIDTH : 1, row = ceil_div<i64>(channels * each, 4) * 4;
        if (into) into[down * row + (left + at) * each + j % WIDTH] = sum;
      }
    }
  }
}
