// Channels-last GroupNorm forward: z = (x - mean) * rstd * weight + bias, y = z or silu(z).
//
// Traffic   Two reads of x, the second from L2 as far as that reaches, and one write of y.
// Mapping   See group_tile.cuh.
// Numerics  fp32, rounded once, in a fixed order. Squares are summed about a typical value of each
//           channel, so neither an offset nor an outlier costs precision.
// Requires  Pointers aligned to 16 bytes; `weight` and `bias` may be null. `statistics` is
//           [samples, groups] of (mean, rstd), and `parts` is [samples, groups, chunks].

#include "group_tile.cuh"

// Merges (mean, squares about it) of several sets, of size(i) elements each and `total` in all.
template <class Part, class Size> INLINE Pair merged(int sets, float total, Part part, Size size) {
  const float pivot = part(0)[0];
  const Pair offset = team_sum(sets, [&](int i) { return Pair{{(part(i)[0] - pivot) * size(i), 0.0f}}; });
  const float mean = pivot + offset[0] * fast_reciprocal(total);
  const Pair squares = team_sum(sets, [&](int i) {
    const Pair moments = part(i);
    return Pair{{moments[1] + (moments[0] - mean) * size(i) * (moments[0] - mean), 0.0f}};
  });
  return {{mean, squares[0]}};
}

// The median of three pixels.
INLINE Vector typical_values(const X* x, const Tile& tile) {
  const Vector a = load<VEC>(x + tile.offset(0)), b = load<VEC>(x + tile.offset(tile.count / 3));
  Vector c = load<VEC>(x + tile.offset(tile.count / 3 * 2));
  UNROLL for (int i = 0; i < VEC; ++i) c[i] = fmaxf(fminf(a[i], b[i]), fminf(fmaxf(a[i], b[i]), c[i]));
  return c;
}

KERNEL_FOR(BLOCKS_PER_SM)
group_norm_forward(const X* __restrict__ x, const W* __restrict__ weight, const W* __restrict__ bias,
                   Y* __restrict__ y, Pair* statistics, Pair* parts, int pixels, int channels, int group_size,
                   int slab_groups, int chunk_pixels, int chunks, float eps, int silu, int pass) {
  __shared__ ChannelSums channel_sums;
  __shared__ Pair of_group[MAX_SLAB_GROUPS];
  const Tile tile(pixels, channels, group_size, slab_groups, chunk_pixels, chunks);
  Vector mean, scale = load_parameter(weight, tile, 1.0f);
  const Vector shift = load_parameter(bias, tile, 0.0f);
  const auto fetch = [&](i64 at) { return load_packed<VEC>(x + at); };

  if (pass != FINISH) {
    Vector pivot;
    Pair sums[VEC] = {};
    tile.walk<false>(fetch, [&] { pivot = typical_values(x, tile); }, [&](i64, const Packed<X, VEC>& values) {
      UNROLL for (int i = 0; i < VEC; ++i) {
        const float distance = values[i] - pivot[i];
        sums[i][0] += distance, sums[i][1] += distance * distance;
      }
    });
    const float share = fast_reciprocal(tile.count);
    channel_sums.reduce(tile, sums, [&](int i, Pair sum) {
      const float offset = sum[0] * share, squares = sum[1] - sum[0] * offset;
      return Pair{{pivot[i] + offset, squares < 0.0f ? 0.0f : squares}};
    });
  }

  const auto merge_group = [&](int group, bool leads) {
    Pair* own = parts + (tile.first_group + group) * chunks;
    const Pair moments =
        pass == FINISH
            ? merged(chunks, pixels, [&](int i) { return own[i]; }, [&](int i) { return float(tile.pixels_of(i)); })
            : merged(group_size, float(group_size) * tile.count,
                     [&](int i) { return channel_sums.of_channel(group * group_size + i); },
                     [&](int) { return float(tile.count); });
    if (!leads) return;
    // Every count is of pixels, so a chunk's squares are stored for one channel, on average.
    const float squares = pass == FINISH ? moments[1] : moments[1] * fast_reciprocal(group_size);
    if (pass == GATHER) {
      own[tile.chunk] = {{moments[0], squares}};
    } else {
      of_group[group] = {{moments[0], rsqrtf(squares * fast_reciprocal(pixels) + eps)}};
      if (tile.chunk == 0) statistics[tile.first_group + group] = of_group[group];
    }
  };
  if (pass == GATHER) return each_group(tile, merge_group);

  const auto prepare = [&] {
    each_group(tile, merge_group);
    __syncthreads();
    tile.each_channel([&](int i, int group) { mean[i] = of_group[group][0], scale[i] *= of_group[group][1]; });
  };
  tile.walk<true>(fetch, prepare, [&](i64 at, const Packed<X, VEC>& values) {
    Vector z;
    UNROLL for (int i = 0; i < VEC; ++i) z[i] = (values[i] - mean[i]) * scale[i] + shift[i];
    if (silu) {
      UNROLL for (int i = 0; i < VEC; ++i) z[i] *= fast_sigmoid(z[i]);
    }
    store(y + at, z);
  });
}
