// left [rows, depth] @ right [depth, cols] + bias, and then an epilogue of epilogues.cuh.
//
// Mapping   A block stays on its SM and takes tiles of 128 x 256. Its warps form a chain: one copies
//           the factors to shared memory, two warpgroups multiply 64 rows each and leave their rounded
//           results there, and FINISHERS warps run the epilogue while the next tile is multiplied.
//           The two blocks of a cluster lie one above the other, and each fetches half of `right`
//           for both. For a gate, those halves are 128 columns of the gate and the same of up.
// Numerics  Sums are fp32, in an order that depends on nothing but the shapes.
// Requires  sm_90a. Every pointer, stride and `cols` aligned to 16 bytes.

#include "row_reduce.cuh"
#include "epilogues.cuh"
#include "instructions.cuh"

constexpr int GROUP = 4 * WARP, MULTIPLIERS = 2, STAGES = 3;
constexpr int ROWS = 64 * MULTIPLIERS, COLS = 256, DEPTH = 64, WIDTH = COLS / PRODUCTS;
// Numbered barriers, one of each for each multiplying warpgroup.
constexpr int WRITTEN = 1, READ = WRITTEN + MULTIPLIERS;
constexpr int HANDING_OVER = GROUP + FINISHERS * WARP;
static_assert(THREADS == FINISHERS * GROUP && CLUSTER == 2, "");

struct Stage {
  T left[ROWS][DEPTH], right[COLS][DEPTH];
};

struct Shared {
  Stage stages[STAGES];
  T results[ROWS][COLS + VEC];  // Padded, so that eight rows lie in different banks.
  u64 full[STAGES], empty[STAGES];
};

// The stage that a warpgroup uses next, and the parity of that use.
struct Turn {
  u32 stage = 0, parity = 0;
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// A block's tiles. Clusters go down a band of rows before they go across, so that those that run at
// one time find each other's factors in L2.
struct Tiles {
  u32 down, across, band, index;
  int row, col;

  INLINE Tiles(u32 rows, u32 cols, u32 band)
      : down(ceil_div<u32>(rows, CLUSTER * ROWS)), across(ceil_div<u32>(cols, WIDTH)), band(band),
        index(blockIdx.x / CLUSTER) {}

  INLINE bool any_left() const { return index < down * across; }

  INLINE bool next() {
    if (!any_left()) return false;
    const u32 top = index / (band * across) * band, inside = index - top * across;
    const u32 height = smaller(band, down - top);
    row = ((top + inside % height) * CLUSTER + blockIdx.x % CLUSTER) * ROWS;
    col = inside / height * WIDTH;
    index += gridDim.x / CLUSTER;
    return true;
  }
};

INLINE void fetch(Shared& shared, Tiles tiles, int depth, const TensorMap& left, const TensorMap& right) {
  const int rank = blockIdx.x % CLUSTER;
  Turn turn;
  while (tiles.next()) {
    const int col = tiles.col + (PRODUCTS == 1 ? rank * COLS / 2 : 0);
    _Pragma("unroll 1") for (int k = 0; k < depth; k += DEPTH, turn.advance()) {
      Stage& stage = shared.stages[turn.stage];
      const u32 full = shared_address(&shared.full[turn.stage]);
      wait_signal(shared_address(&shared.empty[turn.stage]), turn.parity ^ 1);
      arrive_and_expect(full, sizeof(Stage));
      copy_box(shared_address(stage.left), left, k, tiles.row, full);
      UNROLL for (int at = 0; at < COLS / 2; at += 64) {
        const u32 target = shared_address(stage.right[rank * COLS / 2 + at]);
        copy_box_to_both(target, right, BY_ROWS ? col + at : k, BY_ROWS ? k : col + at, full);
      }
    }
  }
  // The block must outlast the other's last arrivals at its signals.
  for (int i = 0; i < STAGES; ++i, turn.advance()) wait_signal(shared_address(&shared.empty[turn.stage]), turn.parity ^ 1);
}

INLINE void multiply_tiles(Shared& shared, Tiles tiles, int depth, int cols, const T* bias, int group) {
  const int lane = threadIdx.x % WARP;
  const u32 results = shared_address(&shared.results[threadIdx.x % (MULTIPLIERS * GROUP) / WARP * 16 + lane % 16][lane / 16 * VEC]);
  const auto release = [&](u32 stage) {
    if (lane < CLUSTER) arrive_at(shared_address(&shared.empty[stage]), lane);
  };
  Turn turn;
  float sums[128] = {};
  for (bool first = true; tiles.next(); first = false) {
    // A thread has two neighbouring columns of every eight, in two rows.
    u32 biases[COLS / VEC];
    UNROLL for (int j = 0; j < COLS / VEC && BIASED; ++j) {
      const int col = tiles.col + j * VEC + lane % 4 * 2;
      biases[j] = col < cols ? load_packed<2>(bias + col).word[0] : 0;
    }
    u32 last = 0;
    _Pragma("unroll 1") for (int k = 0; k < depth; k += DEPTH, turn.advance()) {
      const Stage& stage = shared.stages[turn.stage];
      const u64 left = describe_factor(shared_address(stage.left[64 * group]));
      const u64 right = describe_factor(shared_address(stage.right));
      wait_signal(shared_address(&shared.full[turn.stage]), turn.parity);
      begin_products();
      UNROLL for (int i = 0; i < DEPTH / 16; ++i) {
        multiply<T, BY_ROWS>(sums, left + 2 * i, right + (BY_ROWS ? 128 : 2) * i, k + i > 0);
      }
      commit_products();
      wait_products<LAG>(sums);
      if (!LAG || k > 0) release(LAG ? last : turn.stage);
      last = turn.stage;
    }
    if constexpr (LAG) wait_products<0>(sums), release(last);

    if (!first) wait_barrier(READ + group, HANDING_OVER);
    UNROLL for (int j = 0; j < COLS / VEC; j += 2) {
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        float low = sums[4 * j + 2 * i], high = sums[4 * j + 2 * i + 1];
        if constexpr (BIASED) low += unpack_pair<T>(biases[j + i / 2], false), high += unpack_pair<T>(biases[j + i / 2], true);
        pairs[i] = pack_pair<T>(low, high);
      }
      store_matrices(results + j * sizeof(Vector), pairs);
    }
    pass_barrier(WRITTEN + group, HANDING_OVER);
  }
}

// The warps take turns at batches of whole rows. Each loads the z of its next batch ahead.
INLINE void finish_tiles(Shared& shared, Tiles tiles, const Matrices& matrices, float* partials, i64 stride, int rows, int cols) {
  constexpr int LANES = WIDTH / VEC, STEP = WARP / LANES, TURN = FINISHERS * BATCH * STEP;
  const int thread = threadIdx.x - MULTIPLIERS * GROUP, warp = thread / WARP;
  const int across = thread % LANES * VEC, start = warp * BATCH * STEP + thread % WARP / LANES;
  while (tiles.next()) {
    const int col = tiles.col + across, rows_here = col < cols ? smaller(rows - tiles.row, ROWS) : 0;
    const i64 corner = tiles.row * stride + col, h_corner = i64(tiles.row) * cols + col;
    for (int row = thread / LANES * 8 + thread % 8; row < rows_here && SAVED; row += FINISHERS * STEP * 8) {
      UNROLL for (int part = 0; part < SAVED; ++part) prefetch(matrices.z[part] + corner + row * stride);
    }
    Vector ahead[BATCH][2];
    const auto load_ahead = [&](int top) {
      UNROLL for (int i = 0; i < BATCH * SAVED; ++i) {
        const int row = top + i % BATCH * STEP;
        if (row < rows_here) ahead[i % BATCH][i / BATCH] = load_packed<VEC>(matrices.z[i / BATCH] + corner + row * stride);
      }
    };
    Floats<VEC> sums = {};
    int top = start;
    load_ahead(top);
    _Pragma("unroll 1") for (int group = 0; group < MULTIPLIERS; ++group) {
      wait_barrier(WRITTEN + group, HANDING_OVER);
      _Pragma("unroll 1") for (; top < 64 * (group + 1); top += TURN) {
        Vector z[BATCH][2], products[BATCH][PRODUCTS];
        UNROLL for (int k = 0; k < BATCH; ++k) {
          UNROLL for (int part = 0; part < SAVED; ++part) z[k][part] = ahead[k][part];
          UNROLL for (int part = 0; part < PRODUCTS; ++part) {
            products[k][part] = load_packed<VEC>(&shared.results[top + k * STEP][part * WIDTH + across]);
          }
        }
        load_ahead(top + TURN);
        UNROLL for (int k = 0; k < BATCH; ++k) {
          const i64 row = top + k * STEP;
          if (row < rows_here) finish(matrices, corner + row * stride, h_corner + row * cols, products[k], z[k], sums);
        }
      }
      if (tiles.any_left()) pass_barrier(READ + group, HANDING_OVER);
    }
    if (EPILOGUE == THROUGH_ACTIVATION && partials && rows_here > 0) {
      store(partials + i64(tiles.row / ROWS * FINISHERS + warp) * cols + col, sums);
    }
  }
}

// The z and dz have rows `stride` apart. `partials` gets FINISHERS rows of column sums of dz for
// every 128 rows.
KERNEL_FOR(1) __cluster_dims__(CLUSTER) hopper_product(
    const T* bias, T* z, T* second_z, T* dz, T* second_dz, T* h, const __grid_constant__ TensorMap left,
    const __grid_constant__ TensorMap right, const __grid_constant__ TensorMap second_right,
    float* partials, i64 stride, int rows, int cols, int depth, int band) {
  u8* start = dynamic_shared<u8>();
  Shared& shared = *reinterpret_cast<Shared*>(start + (-shared_address(start) & 1023));  // As the swizzle needs.
  if (threadIdx.x < STAGES) {
    create_signal(shared_address(&shared.full[threadIdx.x]), 1);
    create_signal(shared_address(&shared.empty[threadIdx.x]), CLUSTER * MULTIPLIERS * GROUP / WARP);
  }
  cluster_sync();
  const Tiles tiles(rows, cols, band);
  const int group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP, 0);  // The compiler then knows it as uniform.
  if (group < MULTIPLIERS) {
    claim_registers<FINISHERS == 3 ? 184 : 176>();
    multiply_tiles(shared, tiles, depth, cols, bias, group);
  } else {
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0) - MULTIPLIERS * GROUP / WARP;
    if constexpr (FINISHERS == 3) keep_registers<136>();
    if (warp < FINISHERS) {
      finish_tiles(shared, tiles, {{z, second_z}, {dz, second_dz}, h}, partials, stride, rows, cols);
    } else {
      if constexpr (FINISHERS == 4) keep_registers<32>();
      if (threadIdx.x == THREADS - WARP) fetch(shared, tiles, depth, left, blockIdx.x % CLUSTER ? second_right : right);
    }
  }
}
