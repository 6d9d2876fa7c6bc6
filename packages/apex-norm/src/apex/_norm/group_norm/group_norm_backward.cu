// Channels-last GroupNorm backward. With n the normalized value, dz the gradient before the
// activation and g = weight * dz, over each group: dx = rstd * (g - mean(g) - n * mean(g * n)).
//
// Traffic   Two reads of x and dy, the second from L2 as far as that reaches, and one write of dx.
// Mapping   See group_tile.cuh.
// Numerics  fp32, rounded once, in a fixed order.
// Requires  As the forward kernel. `partials` is null, or [2, samples * chunks, channels rounded
//           up to 4] for the sums of dz * n and of dz.

#include "group_tile.cuh"

struct Inputs {
  Packed<X, VEC> x;
  Packed<Y, VEC> dy;
};

KERNEL_FOR(BLOCKS_PER_SM)
group_norm_backward(const Y* __restrict__ dy, const X* __restrict__ x, const W* __restrict__ weight,
                    const W* __restrict__ bias, const Pair* __restrict__ statistics, X* __restrict__ dx,
                    float* partials, Pair* parts, int samples, int pixels, int channels, int group_size,
                    int slab_groups, int chunk_pixels, int chunks, int silu, int pass) {
  __shared__ ChannelSums channel_sums;
  __shared__ Pair of_group[MAX_SLAB_GROUPS];
  const Tile tile(pixels, channels, group_size, slab_groups, chunk_pixels, chunks);
  const Vector gain = load_parameter(weight, tile, 1.0f), shift = load_parameter(bias, tile, 0.0f);
  Vector mean, rstd;
  tile.each_channel([&](int i, int group) {
    const Pair pair = statistics[tile.first_group + group];
    mean[i] = pair[0], rstd[i] = pair[1];
  });
  const auto fetch = [&](i64 at) { return Inputs{load_packed<VEC>(x + at), load_packed<VEC>(dy + at)}; };
  const auto decode = [&](const Inputs& inputs, Vector& n, Vector& dz) {
    dz = unpack(inputs.dy);
    UNROLL for (int i = 0; i < VEC; ++i) n[i] = (inputs.x[i] - mean[i]) * rstd[i];
    if (!silu) return;
    UNROLL for (int i = 0; i < VEC; ++i) {
      const float z = n[i] * gain[i] + shift[i], sigmoid = fast_sigmoid(z);
      dz[i] *= sigmoid + sigmoid * (z - z * sigmoid);
    }
  };

  if (pass != FINISH) {
    Pair sums[VEC] = {};
    tile.walk<false>(fetch, [] {}, [&](i64, const Inputs& inputs) {
      Vector n, dz;
      decode(inputs, n, dz);
      UNROLL for (int i = 0; i < VEC; ++i) sums[i][0] += dz[i] * n[i], sums[i][1] += dz[i];
    });
    const i64 stride = ceil_div(channels, 4) * 4;
    float* first = partials + (i64(tile.sample) * chunks + tile.chunk) * stride + tile.channel;
    channel_sums.reduce(tile, sums, [&](int i, Pair sum) {
      if (partials != nullptr) first[i] = sum[0], first[stride * samples * chunks + i] = sum[1];
      return Pair{{sum[0] * gain[i], sum[1] * gain[i]}};
    });
  }

  const auto sum_group = [&](int group, bool leads) {
    Pair* own = parts + (tile.first_group + group) * chunks;
    const Pair sum = pass == FINISH
                         ? team_sum(chunks, [&](int i) { return own[i]; })
                         : team_sum(group_size, [&](int i) { return channel_sums.of_channel(group * group_size + i); });
    if (leads) (pass == GATHER ? own[tile.chunk] : of_group[group]) = sum;
  };
  if (pass == GATHER) return each_group(tile, sum_group);

  Vector slope, offset;
  const auto prepare = [&] {
    each_group(tile, sum_group);
    __syncthreads();
    const float share = fast_reciprocal(float(pixels) * group_size);
    tile.each_channel([&](int i, int group) {
      slope[i] = of_group[group][0] * share, offset[i] = of_group[group][1] * share;
    });
  };
  tile.walk<true>(fetch, prepare, [&](i64 at, const Inputs& inputs) {
    Vector n, dz, out;
    decode(inputs, n, dz);
    UNROLL for (int i = 0; i < VEC; ++i) out[i] = rstd[i] * (dz[i] * gain[i] - offset[i] - n[i] * slope[i]);
    store(dx + at, out);
  });
}
