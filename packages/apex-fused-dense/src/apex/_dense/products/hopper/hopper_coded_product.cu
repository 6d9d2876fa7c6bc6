// out [rows, cols] = left [rows, depth] @ weight + bias + onto, for a weight of four-bit codes. The sums
// go on over an adapter's low [rows, rank] @ factor [rank, cols], unless the rank is 0.
//
// The weight is stored as [cols, depth], or with BY_ROWS as [depth, cols], and so is the factor.
//
// Mapping   A block stays on its SM and takes tiles of 128 columns by `height` rows, which the tensor
//           cores see transposed, so that the height may be any multiple of 16. One warpgroup decodes
//           the weight into shared memory, a line of 64 values in each thread, and two multiply 64
//           columns each. The two blocks of a cluster lie side by side, and each fetches half of
//           `left` for both.
// Numerics  Decoded values are those of decode_four_bit.cu. Sums are fp32, in an order that depends on
//           nothing but the shapes. They are rounded to T before `onto` is added.
// Requires  sm_90a. Every pointer, stride and `cols` aligned to 16 bytes. The weight's rows and blocks
//           are multiples of 64 long. `onto` may be `out`.

#include "row_reduce.cuh"
#include "../../include/four_bit.cuh"
#include "instructions.cuh"

constexpr int GROUP = 4 * WARP, MULTIPLIERS = 2, STAGES = 4, BATCH = 4, VEC = 8;
constexpr int COLS = 64 * MULTIPLIERS, DEPTH = 64, TALLEST = 256, PASS = 128;
static_assert(THREADS == (MULTIPLIERS + 1) * GROUP && CLUSTER == 2, "");

struct Stage {
  T left[TALLEST][DEPTH], weight[COLS][DEPTH];
};

struct Shared {
  Stage stages[STAGES];
  T results[MULTIPLIERS][PASS][64];  // Swizzled as the stages are.
  float nested_table[256];
  u64 full[STAGES], empty[STAGES];
};

INLINE int swizzled(int line, int vector) { return (vector ^ line % 8) * VEC; }

// A block's tiles. Those that run at one time share their codes.
struct Tiles {
  u32 down, count, index;
  int height, row, col;

  INLINE Tiles(u32 rows, u32 cols, int height)
      : down(ceil_div<u32>(rows, height)), count(down * ceil_div<u32>(cols, CLUSTER * COLS)),
        index(blockIdx.x / CLUSTER), height(height) {}

  INLINE bool next() {
    if (index >= count) return false;
    row = index % down * height;
    col = (index / down * CLUSTER + blockIdx.x % CLUSTER) * COLS;
    index += gridDim.x / CLUSTER;
    return true;
  }
};

// A decoder's line of a stage. With BY_ROWS two neighbours read one row of codes, and the second takes
// its halves in the other order, so that their stores meet different banks.
INLINE int own_line() { return BY_ROWS ? threadIdx.x % GROUP / 2 + threadIdx.x % 2 * 64 : threadIdx.x % GROUP; }
INLINE int own_swap() { return BY_ROWS ? threadIdx.x % 2 * 4 : 0; }

// The codes of 64 values, and the parts of their one scale.
struct Line {
  Packed<float, 4> codes[2];
  S stored;
  float outer;
};

// Scales the 16 values of the table, and then only moves their bytes.
INLINE void decode_line(const Line& line, const Floats<16>& table, float scale, Packed<T, VEC> (&values)[8]) {
  u32 bytes[2][4];  // The low and the high ones.
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32 first = pack_pair<T>(table[4 * i] * scale, table[4 * i + 1] * scale);
    const u32 second = pack_pair<T>(table[4 * i + 2] * scale, table[4 * i + 3] * scale);
    bytes[0][i] = pick_bytes(first, second, 0x6420), bytes[1][i] = pick_bytes(first, second, 0x7531);
  }
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 word = line.codes[i / 4].word[i % 4], places = word & 0x77777777, halves = word >> 1 & 0x44444444 | 0x32103210;
    UNROLL for (int j = 0; j < 2; ++j) {
      u32 found[2];
      UNROLL for (int k = 0; k < 2; ++k) {
        const u32 lower = pick_bytes(bytes[k][0], bytes[k][1], places >> 16 * j);
        found[k] = pick_bytes(lower, pick_bytes(bytes[k][2], bytes[k][3], places >> 16 * j), halves >> 16 * j);
      }
      values[i].word[2 * j] = pick_bytes(found[0], found[1], 0x4051);
      values[i].word[2 * j + 1] = pick_bytes(found[0], found[1], 0x6273);
    }
  }
}

struct Factors {
  const u8* codes;
  const float* table;
  Scales scales;
  const TensorMap &left, &low, &factor;
  int cols, depth, rank;

  // This thread's line at depth k. Outside the weight it is the nearest one, which meets zeros or is not stored.
  INLINE Line load(int col, int k) const {
    const int row = BY_ROWS ? smaller(k + own_line() % 64, depth - 1) : smaller(col + own_line(), cols - 1);
    const int start = BY_ROWS ? smaller(col + own_line() / 64 * 64, cols - 64) : smaller(k, depth - 64);
    const i64 at = i64(row) * (BY_ROWS ? cols : depth) + start, block = at >> scales.shift;
    const float outer = Same<S, float>::value ? 1.0f : scales.outer[block >> scales.outer_shift];
    const float* words = reinterpret_cast<const float*>(codes + at / 2);
    return {{load_packed<4>(words + own_swap()), load_packed<4>(words + (4 ^ own_swap()))}, scales.stored[block], outer};
  }
};

// Waits for the stage, and has the copy engine fill its `left`, and `more` bytes.
INLINE void begin_stage(Shared& shared, const Turn<STAGES>& turn, const Tiles& tiles, const TensorMap& left, int k, int more) {
  wait_signal(shared_address(&shared.empty[turn.stage]), turn.parity ^ 1);
  if (threadIdx.x % GROUP) return;
  const u32 full = shared_address(&shared.full[turn.stage]);
  const int first = blockIdx.x % CLUSTER * tiles.height / 2;
  arrive_and_expect(full, tiles.height * DEPTH * sizeof(T) + more);
  copy_box_to_both(shared_address(shared.stages[turn.stage].left[first]), left, k, tiles.row + first, full);
}

INLINE void end_stage(Shared& shared, Turn<STAGES>& turn) {
  __syncwarp();
  if (threadIdx.x % WARP == 0) arrive(shared_address(&shared.full[turn.stage]));
  turn.advance();
}

INLINE void decode_tiles(Shared& shared, Tiles tiles, const Factors& factors) {
  const int thread = threadIdx.x % GROUP;
  const Floats<16> table = load<16>(factors.table);
  const float offset = Same<S, float>::value ? 0.0f : *factors.scales.offset;
  Turn<STAGES> turn;
  while (tiles.next()) {
    Line ahead[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) ahead[i] = factors.load(tiles.col, i * DEPTH);
    _Pragma("unroll 1") for (int k = 0; k < factors.depth; k += BATCH * DEPTH) {
      Line lines[BATCH];
      float scales[BATCH];
      UNROLL for (int i = 0; i < BATCH; ++i) {
        lines[i] = ahead[i], scales[i] = lines[i].stored;
        if (Same<S, u8>::value) scales[i] = __fadd_rn(__fmul_rn(shared.nested_table[u32(lines[i].stored)], lines[i].outer), offset);
      }
      UNROLL for (int i = 0; i < BATCH; ++i) ahead[i] = factors.load(tiles.col, k + (BATCH + i) * DEPTH);
      UNROLL for (int i = 0; i < BATCH; ++i) {
        if (k + i * DEPTH >= factors.depth) break;
        Packed<T, VEC> values[8];
        begin_stage(shared, turn, tiles, factors.left, k + i * DEPTH, 0);
        decode_line(lines[i], table, scales[i], values);
        UNROLL for (int j = 0; j < 8; ++j) store_packed(&shared.stages[turn.stage].weight[own_line()][swizzled(own_line(), j ^ own_swap())], values[j]);
        end_stage(shared, turn);
      }
    }
    _Pragma("unroll 1") for (int k = 0; k < factors.rank; k += DEPTH) {
      begin_stage(shared, turn, tiles, factors.low, k, sizeof(Stage::weight));
      UNROLL for (int at = 0; at < COLS && thread == 0; at += 64) {
        const u32 target = shared_address(shared.stages[turn.stage].weight[at]);
        copy_box(target, factors.factor, BY_ROWS ? tiles.col + at : k, BY_ROWS ? k : tiles.col + at, shared_address(&shared.full[turn.stage]));
      }
      end_stage(shared, turn);
    }
  }
}

template <int HEIGHT> INLINE void multiply_tile(Shared& shared, Turn<STAGES>& turn, float (&sums)[128], int height, int steps, int group) {
  if constexpr (HEIGHT < TALLEST) {
    if (height > HEIGHT) return multiply_tile<HEIGHT + 16>(shared, turn, sums, height, steps, group);
  }
  _Pragma("unroll 1") for (int step = 0; step < steps; ++step, turn.advance()) {
    const Stage& stage = shared.stages[turn.stage];
    const u64 weight = describe_factor(shared_address(stage.weight[64 * group])), left = describe_factor(shared_address(stage.left));
    wait_signal(shared_address(&shared.full[turn.stage]), turn.parity);
    publish_to_products();  // In a decoder it would wait for the loads that are under way.
    begin_products();
    UNROLL for (int i = 0; i < DEPTH / 16; ++i) multiply_turned<T, BY_ROWS, HEIGHT>(sums, weight + (BY_ROWS ? 128 : 2) * i, left + 2 * i);
    // The other warpgroup fills this wait. Leaving a step under way takes 2% longer.
    finish_products(sums);
    if (threadIdx.x % WARP < CLUSTER) arrive_at(shared_address(&shared.empty[turn.stage]), threadIdx.x % WARP);
  }
}

// A warpgroup's sums go through shared memory, PASS rows at a time, to leave in whole lines.
INLINE void store_tile(T (&results)[PASS][64], const float (&sums)[128], const Tiles& tiles, const T* bias, const T* onto,
                       T* out, int rows, int cols, int group) {
  const int thread = threadIdx.x % GROUP, warp = thread / WARP, lane = thread % WARP, first = tiles.col + 64 * group;
  float biases[2] = {};
  UNROLL for (int i = 0; i < 2 && bias; ++i) biases[i] = to_float(bias[smaller(first + 16 * warp + 8 * i + lane / 4, cols - 1)]);
  const u32 target = shared_address(&results[lane / 16 * 8 + lane % 8][swizzled(lane, 2 * warp + lane / 8 % 2)]);
  const int col = first + thread % 8 * VEC, rows_here = col < cols ? smaller(rows - tiles.row, tiles.height) : 0;
  UNROLL for (int top = 0; top < TALLEST; top += PASS) {
    if (top >= tiles.height) break;
    sync_threads(GROUP, 1 + group);
    UNROLL for (int j = 0; j < PASS / 16; ++j) {
      const float* own = sums + top / 2 + 8 * j;
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<T>(own[2 * i] + biases[i % 2], own[2 * i + 1] + biases[i % 2]);
      store_matrices<true>(target + 16 * j * sizeof(results[0]), pairs);
    }
    const i64 corner = i64(tiles.row + top + thread / 8) * cols + col;
    Packed<T, VEC> added[PASS / 16] = {};
    UNROLL for (int j = 0; j < PASS / 16; ++j) {
      if (onto && top + 16 * j + thread / 8 < rows_here) added[j] = load_packed<VEC>(onto + corner + i64(16 * j) * cols);
    }
    sync_threads(GROUP, 1 + group);
    UNROLL for (int j = 0; j < PASS / 16; ++j) {
      const int line = 16 * j + thread / 8;
      Packed<T, VEC> values = load_packed<VEC>(&results[line][swizzled(line, thread % 8)]);
      if (onto) values = pack<T>(Sum()(unpack(values), unpack(added[j])));
      if (top + line < rows_here) store_packed(out + corner + i64(16 * j) * cols, values);
    }
  }
}

KERNEL_FOR(1) __cluster_dims__(CLUSTER) hopper_coded_product(
    const u8* codes, const float* table, const S* stored_scales, const float* nested_table, const float* nested_scales,
    const float* offset, const __grid_constant__ TensorMap left, const __grid_constant__ TensorMap low,
    const __grid_constant__ TensorMap factor, const T* bias, const T* onto, T* out, int shift, int nested_shift, int rows,
    int cols, int depth, int rank, int height) {
  u8* start = dynamic_shared<u8>();
  Shared& shared = *reinterpret_cast<Shared*>(start + (-shared_address(start) & 1023));  // As the swizzle needs.
  if (threadIdx.x == 0) {
    for (u64& signal : shared.full) create_signal(shared_address(&signal), 1 + GROUP / WARP);
    for (u64& signal : shared.empty) create_signal(shared_address(&signal), CLUSTER * MULTIPLIERS * GROUP / WARP);
  }
  if (Same<S, u8>::value && threadIdx.x < 256) shared.nested_table[threadIdx.x] = nested_table[threadIdx.x];
  cluster_sync();
  Tiles tiles(rows, cols, height);
  const int group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP, 0);  // The compiler then knows it as uniform.
  if (group < MULTIPLIERS) {
    Turn<STAGES> turn;
    const int steps = ceil_div(depth, DEPTH) + ceil_div(rank, DEPTH);
    while (tiles.next()) {
      float sums[128] = {};
      multiply_tile<LOWEST>(shared, turn, sums, height, steps, group);
      store_tile(shared.results[group], sums, tiles, bias, onto, out, rows, cols, group);
    }
  } else {
    const Scales scales = {stored_scales, nested_table, nested_scales, offset, shift, nested_shift};
    decode_tiles(shared, tiles, {codes, table, scales, left, low, factor, cols, depth, rank});
  }
  __syncwarp();
  cluster_sync();  // A block must outlast the other's arrivals at its signals.
}
