// left [rows, depth] @ right [depth, cols] + bias, and then an epilogue of epilogues.cuh.
// With NARROW, the sums go on over an adapter's low [rows, rank] @ factor [rank, cols].
//
// Mapping   A block stays on its SM and takes tiles of 128 x 256. Its warps form a chain: one copies
//           the factors to shared memory, two warpgroups multiply 64 rows each and leave their rounded
//           results there, and seven finishers run the epilogue while the next tile is multiplied.
//           Beside the products a warp issues about every third cycle, so fewer finishers fall behind.
//           The two blocks of a cluster lie one above the other, and each fetches half of `right`
//           for both. For a gate, those halves are 128 columns of the gate and the same of up.
// Numerics  Sums are fp32, in an order that depends on nothing but the shapes.
// Requires  sm_90a. Every pointer, stride and `cols` aligned to 16 bytes, and strides below 2^24.

#include "row_reduce.cuh"
#include "instructions.cuh"
#include "epilogues.cuh"

constexpr int GROUP = 4 * WARP, MULTIPLIERS = 2, FINISHERS = 7, STAGES = 3, BATCH = 2;
constexpr int ROWS = 64 * MULTIPLIERS, COLS = 256, DEPTH = 64, WIDTH = COLS / PRODUCTS;
static_assert(THREADS == MULTIPLIERS * GROUP + (FINISHERS + 1) * WARP && CLUSTER == 2, "");

struct Stage {
  T left[ROWS][DEPTH], right[COLS][DEPTH];
};

struct Shared {
  Stage stages[STAGES];
  T results[ROWS][COLS + VEC];  // Padded, so that eight rows lie in different banks.
  float sums[2][FINISHERS][COLS];  // For this tile and the next.
  u64 full[STAGES], empty[STAGES], written[MULTIPLIERS], read[MULTIPLIERS];
};

// A block's tiles. Clusters go down a band of rows before they go across, so that those that run at
// one time find each other's factors in L2. A low band writes longer runs, which matters more
// for shallow products.
struct Tiles {
  u32 down, across, band, index;
  int row, col;

  INLINE Tiles(u32 rows, u32 cols, u32 depth)
      : down(ceil_div<u32>(rows, CLUSTER * ROWS)), across(ceil_div<u32>(cols, WIDTH)),
        band(depth > 1024 ? 8 : 4), index(blockIdx.x / CLUSTER) {}

  INLINE bool next() {
    if (index >= down * across) return false;
    const u32 top = index / (band * across) * band, inside = index - top * across;
    const u32 height = smaller(band, down - top);
    row = ((top + inside % height) * CLUSTER + blockIdx.x % CLUSTER) * ROWS;
    col = inside / height * WIDTH;
    index += gridDim.x / CLUSTER;
    return true;
  }
};

// One product's factors. `right` meets the columns of `left` from `shift` on, and zeros the others.
struct Factors {
  const TensorMap &left, &right;
  int depth, shift;
};

INLINE void fetch_tile(Shared& shared, Turn<STAGES>& turn, const Tiles& tiles, const Factors& factors) {
  const int rank = blockIdx.x % CLUSTER;
  const int col = tiles.col + (PRODUCTS == 1 ? rank * COLS / 2 : 0);
  _Pragma("unroll 1") for (int k = 0; k < factors.depth; k += DEPTH, turn.advance()) {
    Stage& stage = shared.stages[turn.stage];
    const u32 full = shared_address(&shared.full[turn.stage]);
    wait_signal(shared_address(&shared.empty[turn.stage]), turn.parity ^ 1);
    arrive_and_expect(full, sizeof(Stage));
    copy_box(shared_address(stage.left), factors.left, k, tiles.row, full);
    UNROLL for (int at = 0; at < COLS / 2; at += 64) {
      const u32 target = shared_address(stage.right[rank * COLS / 2 + at]);
      const int inner = k - factors.shift;
      copy_box_to_both(target, factors.right, BY_ROWS ? col + at : inner, BY_ROWS ? inner : col + at, full);
    }
  }
}

INLINE void fetch(Shared& shared, Tiles tiles, const Factors& wide, const Factors& narrow) {
  Turn<STAGES> turn;
  while (tiles.next()) {
    fetch_tile(shared, turn, tiles, wide);
    if constexpr (NARROW) fetch_tile(shared, turn, tiles, narrow);
  }
}

INLINE void multiply_tiles(Shared& shared, Tiles tiles, const T* bias, int cols, int depth, int group) {
  const int lane = threadIdx.x % WARP;
  const u32 results = shared_address(&shared.results[threadIdx.x / WARP * 16 + lane % 16][lane / 16 * VEC]);
  Turn<STAGES> turn;
  float sums[128] = {};  // NVRTC 12.8 waits for each product if these start undefined.
  for (u32 parity = 0; tiles.next(); parity ^= 1) {
    // A thread has two neighbouring columns of every eight. It holds a part of its warp's biases.
    u32 biases[COLS / 64] = {};
    UNROLL for (int i = 0; i < COLS / 64 && EPILOGUE == ACTIVATE; ++i) {
      const int col = tiles.col + 64 * i + 2 * lane;
      if (bias && col < cols) biases[i] = load_packed<2>(bias + col).word[0];
    }
    _Pragma("unroll 1") for (int k = 0; k < depth; k += DEPTH, turn.advance()) {
      const Stage& stage = shared.stages[turn.stage];
      const u64 left = describe_factor(shared_address(stage.left[64 * group]));
      const u64 right = describe_factor(shared_address(stage.right));
      wait_signal(shared_address(&shared.full[turn.stage]), turn.parity);
      begin_products();
      UNROLL for (int i = 0; i < DEPTH / 16; ++i) {
        UNROLL for (int half = 0; half < 2; ++half) {
          const u64 part = right + half * sizeof(stage.right) / 2 / 16;
          multiply<T, BY_ROWS>(sums + 64 * half, left + 2 * i, part + (BY_ROWS ? 128 : 2) * i, k + i > 0);
        }
      }
      // The other warpgroup fills this wait, and the stage is free a step sooner than without it.
      finish_products(sums);
      if (lane < CLUSTER) arrive_at(shared_address(&shared.empty[turn.stage]), lane);
    }

    UNROLL for (int j = 0; j < COLS / VEC && EPILOGUE == ACTIVATE; ++j) {
      const u32 pair = __shfl_sync(ALL_LANES, biases[j / 8], j % 8 * 4 + lane % 4);
      UNROLL for (int i = 0; i < 4; ++i) sums[4 * j + i] += unpack_pair<T>(pair, i % 2);
    }
    wait_signal(shared_address(&shared.read[group]), parity ^ 1);
    UNROLL for (int j = 0; j < COLS / VEC; j += 2) {
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<T>(sums[4 * j + 2 * i], sums[4 * j + 2 * i + 1]);
      store_matrices(results + j * sizeof(Vector), pairs);
    }
    arrive(shared_address(&shared.written[group]));
  }
}

// Adds up the finishers' column sums of one tile. `target` has room for `cols` of them.
INLINE void add_sums(float (&parts)[FINISHERS][COLS], int thread, const Floats<VEC>& own, float* target, int cols) {
  store(parts[0] + thread * VEC, own);
  sync_threads(FINISHERS * WARP);
  if (4 * thread >= smaller(cols, COLS)) return;
  Floats<4> total = {};
  UNROLL for (int warp = 0; warp < FINISHERS; ++warp) {
    const Floats<4> part = load<4>(parts[warp] + 4 * thread);
    UNROLL for (int i = 0; i < 4; ++i) total[i] += part[i];
  }
  store(target + 4 * thread, total);
}

// The warps take turns at batches of whole rows. Each loads the z of its next batch ahead.
// Prefetching z into L2, by the tile or by the row, is slower.
INLINE void finish_tiles(Shared& shared, Tiles tiles, const Matrices& matrices, float* partials, u32 stride, int rows, int cols) {
  constexpr int LANES = WIDTH / VEC, STEP = WARP / LANES, TURN = FINISHERS * BATCH * STEP;
  const int thread = threadIdx.x - MULTIPLIERS * GROUP;
  // The batch that is left over goes to the fourth warp, which shares its scheduler with no other.
  const int start = (thread / WARP + 4) % FINISHERS * BATCH * STEP + thread % WARP / LANES;
  const int across = thread % LANES * VEC;
  for (u32 parity = 0; tiles.next(); parity ^= 1) {
    const int col = tiles.col + across, rows_here = col < cols ? smaller(rows - tiles.row, ROWS) : 0;
    const i64 corner = i64(tiles.row) * stride + col, h_corner = i64(tiles.row) * cols + col;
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
      wait_signal(shared_address(&shared.written[group]), parity);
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
          const int row = top + k * STEP;
          if (row < rows_here) finish(matrices, corner + row * stride, h_corner + row * u32(cols), products[k], z[k], sums);
        }
      }
      arrive(shared_address(&shared.read[group]));
    }
    if (EPILOGUE == THROUGH_ACTIVATION && partials && tiles.row < rows) {
      add_sums(shared.sums[parity], thread, sums, partials + i64(tiles.row / ROWS) * cols + tiles.col, cols - tiles.col);
    }
  }
}

// The z and dz have rows `stride` apart. `partials` gets the column sums of every 128 rows of dz.
KERNEL_FOR(1) __cluster_dims__(CLUSTER) hopper_product(
    const T* bias, T* z, T* second_z, T* dz, T* second_dz, T* h, const __grid_constant__ TensorMap left,
    const __grid_constant__ TensorMap right, const __grid_constant__ TensorMap second_right,
    const __grid_constant__ TensorMap low, const __grid_constant__ TensorMap factor,
    const __grid_constant__ TensorMap second_factor, float* partials, int stride, int rows, int cols, int depth,
    int rank, int second_shift) {
  u8* start = dynamic_shared<u8>();
  Shared& shared = *reinterpret_cast<Shared*>(start + (-shared_address(start) & 1023));  // As the swizzle needs.
  if (threadIdx.x == 0) {
    for (u64& signal : shared.full) create_signal(shared_address(&signal), 1);
    for (u64& signal : shared.empty) create_signal(shared_address(&signal), CLUSTER * MULTIPLIERS * GROUP / WARP);
    for (u64& signal : shared.written) create_signal(shared_address(&signal), GROUP);
    for (u64& signal : shared.read) create_signal(shared_address(&signal), FINISHERS * WARP);
  }
  cluster_sync();
  const Tiles tiles(rows, cols, depth);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);  // The compiler then knows it as uniform.
  if (warp < 4 * MULTIPLIERS) {
    claim_registers<160>();
    multiply_tiles(shared, tiles, bias, cols, NARROW ? ceil_div(depth, DEPTH) * DEPTH + rank : depth, warp / 4);
  } else {
    keep_registers<96>();
    if (warp < 4 * MULTIPLIERS + FINISHERS) {
      finish_tiles(shared, tiles, {{z, second_z}, {dz, second_dz}, h}, partials, stride, rows, cols);
    } else if (threadIdx.x == THREADS - WARP) {
      const bool second = blockIdx.x % CLUSTER;
      fetch(shared, tiles, {left, second ? second_right : right, depth, 0},
            {low, second ? second_factor : factor, rank, second ? second_shift : 0});
    }
  }
  __syncwarp();
  cluster_sync();  // A block must outlast the other's arrivals at its signals.
}
