// The channels and pixels that one thread of a channels-last GroupNorm owns.
//
// A sample is [pixels, channels]. A block takes a slab of whole groups across, and a chunk of the
// pixels down. A thread keeps to the same VEC channels. With one chunk, a launch both sums and
// applies; with more, a GATHER launch leaves each chunk's sums, and a FINISH launch merges them.

#include "row_reduce.cuh"

constexpr int MAX_SLAB_GROUPS = 64;

enum { WHOLE, GATHER, FINISH };

using Vector = Floats<VEC>;
using Pair = Floats<2>;

struct Tile {
  int channels, group_size, slab_groups, pixels, chunk_pixels, chunks;
  int lanes, depth;    // The block's threads across and down. Those left over idle.
  int lane, level;     // This thread's place among them.
  int chunk, count;    // The block's chunk, and its pixels.
  int sample, channel;
  i64 first_group;     // Of the block, counted over all samples.
  i64 origin;          // Of this thread's channels in the chunk's first pixel.

  INLINE Tile(int pixels, int channels, int group_size, int slab_groups, int chunk_pixels, int chunks)
      : channels(channels), group_size(group_size), slab_groups(slab_groups), pixels(pixels),
        chunk_pixels(chunk_pixels), chunks(chunks) {
    const u32 width = slab_groups * group_size, slabs = u32(channels) / width, slab = blockIdx.x % slabs;
    lanes = width / VEC, depth = THREADS / u32(lanes);
    lane = threadIdx.x % lanes, level = threadIdx.x / lanes;
    chunk = blockIdx.x / slabs % chunks, sample = blockIdx.x / slabs / chunks;
    count = pixels_of(chunk);
    channel = slab * width + lane * VEC;
    first_group = (i64(sample) * slabs + slab) * slab_groups;
    origin = (i64(sample) * pixels + chunk * chunk_pixels) * channels + channel;
  }

  INLINE int pixels_of(int which) const { return smaller(chunk_pixels, pixels - which * chunk_pixels); }
  INLINE i64 offset(int pixel) const { return origin + i64(pixel) * channels; }

  // Calls visit(i, group in the slab) for each of this thread's channels.
  template <class Visit> INLINE void each_channel(Visit visit) const {
    int group = u32(lane * VEC) / group_size, place = lane * VEC - group * group_size;
    UNROLL for (int i = 0; i < VEC; ++i) {
      visit(i, group);
      if (++place == group_size) place = 0, ++group;
    }
  }

  // Calls use(offset, fetch(offset)) for this thread's pixels, with BATCH fetches under way. All
  // threads call prepare() during the first of them. The second visit goes BACKWARDS, to start
  // with what the cache still holds.
  template <bool BACKWARDS, class Fetch, class Prepare, class Use>
  INLINE void walk(Fetch fetch, Prepare prepare, Use use) const {
    const i64 step = i64(BACKWARDS ? -depth : depth) * channels;
    i64 at = offset(BACKWARDS ? count - 1 - level : level);
    int left = level < depth ? count - level : 0;
    decltype(fetch(at)) batch[BATCH] = {};
    UNROLL for (int k = 0; k < BATCH; ++k) {
      if (k * depth < left) batch[k] = fetch(at + k * step);
    }
    prepare();
    for (; left > 0; left -= BATCH * depth, at += BATCH * step) {
      UNROLL for (int k = 0; k < BATCH; ++k) {
        if (k * depth < left) use(at + k * step, batch[k]);
      }
      UNROLL for (int k = 0; k < BATCH; ++k) {
        if ((BATCH + k) * depth < left) batch[k] = fetch(at + (BATCH + k) * step);
      }
    }
  }
};

// Two sums for each channel of the slab, in shared memory.
struct ChannelSums {
  Pair table[VEC][THREADS];

  INLINE Pair& of_channel(int in_slab) { return table[u32(in_slab) % VEC][u32(in_slab) / VEC]; }

  // Adds up the threads' sums. Then the threads of level 0 replace each by finish(i, sum).
  template <class Finish> INLINE void reduce(const Tile& tile, const Pair (&sums)[VEC], Finish finish) {
    UNROLL for (int i = 0; i < VEC; ++i) table[i][threadIdx.x] = sums[i];
    __syncthreads();
    const int middle = larger(THREADS / VEC / tile.lanes, 1) * tile.lanes;
    fold(tile.depth * tile.lanes, middle);
    if (middle > tile.lanes) fold(middle, tile.lanes);
    if (tile.level == 0) {
      UNROLL for (int i = 0; i < VEC; ++i) table[i][tile.lane] = finish(i, table[i][tile.lane]);
    }
    __syncthreads();
  }

 private:
  INLINE void fold(int length, int width) {
    Pair* row = table[threadIdx.x / (THREADS / VEC)];
    for (int first = threadIdx.x % (THREADS / VEC); first < width; first += THREADS / VEC) {
      Pair sum = row[first];
      _Pragma("unroll 4") for (int at = first + width; at < length; at += width) sum = Sum()(sum, row[at]);
      row[first] = sum;
    }
    __syncthreads();
  }
};

// Eight lanes work on each group of the slab. Spare teams repeat the last, to join the shuffles.
constexpr int TEAM = 8;

template <class Visit> INLINE void each_group(const Tile& tile, Visit visit) {
  for (int lead = threadIdx.x / WARP * (WARP / TEAM); lead < tile.slab_groups; lead += THREADS / TEAM) {
    const int group = lead + threadIdx.x % WARP / TEAM;
    visit(smaller(group, tile.slab_groups - 1), group < tile.slab_groups && threadIdx.x % TEAM == 0);
  }
}

template <class Term> INLINE Pair team_sum(int terms, Term term) {
  Pair sum = {};
  _Pragma("unroll 8") for (int i = threadIdx.x % TEAM; i < terms; i += TEAM) sum = Sum()(sum, term(i));
  return lane_reduce<TEAM>(sum, Sum());
}

INLINE Vector load_parameter(const W* parameter, const Tile& tile, float absent) {
  Vector values;
  UNROLL for (int i = 0; i < VEC; ++i) values[i] = absent;
  return parameter == nullptr ? values : load<VEC>(parameter + tile.channel);
}
