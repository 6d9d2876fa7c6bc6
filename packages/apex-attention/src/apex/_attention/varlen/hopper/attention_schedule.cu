// Makes the schedule of the queries in block 0, and that of the keys in block 1.
//
// Mapping   A counting sort by the number of others. A warp takes a sequence, and a lane a tile.
//           Tiles of one rank come in any order, on which no result depends.
// Requires  A schedule has room for rows / height + sequences tiles.

#include "schedule.cuh"

constexpr int RANKS = THREADS;
static_assert(THREADS == WARP * WARP, "");

KERNEL attention_schedule(Schedule* of_queries, Schedule* of_keys, const int* query_bounds, const int* key_bounds,
                          int sequences, int query_height, int key_height, int left, int right, int longest) {
  __shared__ int places[RANKS], totals[WARP];
  const bool by_keys = blockIdx.x;
  Schedule& schedule = *(by_keys ? of_keys : of_queries);
  const int *own = by_keys ? key_bounds : query_bounds, *other = by_keys ? query_bounds : key_bounds;
  const int height = by_keys ? key_height : query_height, grain = larger(64, ceil_div(longest, RANKS - 1));
  const Reach reach = {by_keys ? right : left, by_keys ? left : right};
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;

  const auto for_each_tile = [&](auto visit) {
    for (int i = warp; i < sequences; i += WARP) {
      const int end = own[i + 1], other_begin = other[i], other_end = other[i + 1], shift = other_end - end;
      for (int first = own[i] + lane * height; first < end; first += WARP * height) {
        const int start = larger(other_begin, first + shift - reach.before);
        const int stop = larger(start, smaller(other_end, smaller(first + height, end) + shift + reach.after));
        visit(Tile{first, end, start, stop, shift}, places[larger(RANKS - 1 - ceil_div(stop - start, grain), 0)]);
      }
    }
  };
  const auto sum_up_to_lane = [&](int value) {
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
      const int lower = __shfl_up_sync(ALL_LANES, value, distance);
      if (lane >= distance) value += lower;
    }
    return value;
  };

  places[threadIdx.x] = 0;
  __syncthreads();
  for_each_tile([](const Tile&, int& count) { atomicAdd(&count, 1); });
  __syncthreads();
  const int count = places[threadIdx.x], in_warp = sum_up_to_lane(count);
  if (lane == WARP - 1) totals[warp] = in_warp;
  __syncthreads();
  const int through = in_warp + __shfl_sync(ALL_LANES, sum_up_to_lane(totals[lane]) - totals[lane], warp);
  places[threadIdx.x] = through - count;
  if (threadIdx.x == THREADS - 1) schedule.count = through, schedule.taken = 0;
  __syncthreads();
  Tile* tiles = schedule.tiles;
  for_each_tile([&](const Tile& tile, int& place) { tiles[atomicAdd(&place, 1)] = tile; });
}
