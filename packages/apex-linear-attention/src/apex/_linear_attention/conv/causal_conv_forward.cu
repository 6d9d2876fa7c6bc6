// y = silu(bias + the sum of each channel's last WIDTH inputs times its taps), within each sequence.
//
// Traffic   One read of x, and one write of y. The HALO tokens before a run come from a cache.
// Mapping   See run.cuh. Neighbouring blocks take neighbouring channels.
// Numerics  fp32, rounded once.
// Requires  VEC divides `channels` and `stride`. y is contiguous.

#include "refuse.cuh"
#include "run.cuh"

KERNEL causal_conv_forward(const T* __restrict__ x, const W* weight, const W* bias, const int* bounds,
                           T* __restrict__ y, i64 stride, int sequences, int tokens, int length, int channels) {
  if (bounds && blockIdx.x == 0) {
    for (int i = threadIdx.x; i <= sequences; i += THREADS) {
      const int before = i ? larger(smaller(bounds[i - 1], tokens), 0) : 0;
      in_range(i ? "each of bounds, given the one before it," : "the first of bounds", bounds[i], before, i ? tokens : 0);
    }
  }
  const int across = ceil_div(channels, WARP * VEC);
  const int channel = (blockIdx.x % across * WARP + threadIdx.x % WARP) * VEC;
  const int start = (blockIdx.x / across * WARPS + threadIdx.x / WARP) * STEPS;
  if (channel >= channels || start >= tokens) return;
  x += channel, y += i64(start) * channels + channel;

  const Run run(start, bounds, sequences, tokens, length);
  Vector next[GROUP];
  UNROLL for (int k = 0; k < GROUP; ++k) next[k] = run.read(x, stride, k);
  Window window(weight, bias, channel);
  window.fill(run, x, stride);
  _Pragma("unroll 1") for (int first = 0; first < STEPS; first += GROUP) {
    UNROLL for (int k = 0; k < GROUP; ++k) {
      const int step = first + k;
      window.push(next[k], run.begins_at(step));
      next[k] = run.read(x, stride, step + GROUP);
      Values z = window.sum();
      if constexpr (SILU) {
        UNROLL for (int i = 0; i < VEC; ++i) z[i] *= fast_sigmoid(z[i]);
      }
      if (start + step < tokens) store_packed(y + i64(step) * channels, run.has(step) ? pack<T>(z) : Vector{});
    }
  }
}
