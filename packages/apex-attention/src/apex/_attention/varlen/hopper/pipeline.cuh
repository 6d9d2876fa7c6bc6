// How the three attention kernels move their data. Each declares PASS before it includes this.
//
// A block stays on its SM, and takes one *task* after another: a tile of the schedule, for one unit of
// heads. It *holds* the tile's rows in shared memory, while their others pass through a ring of slots,
// STEP rows at a time. Two warpgroups compute, on a part of 64 held rows each, and write their results
// over those rows. Of the third warpgroup, one warp claims tasks and loads what is held, one fills the
// ring, one adds the queries' numbers to it, and one stores the results. No copy crosses the end of a sequence.
//
//   PASS        Held      Through the ring        Results
//   FORWARD     q         k, v                    out
//   QUERIES     q, dout   out at first; k, v      dq
//   KEYS        k, v      q, dout, and numbers    dk, dv

#include "instructions.cuh"
#include "schedule.cuh"

constexpr int FORWARD = 0, QUERIES = 1, KEYS = 2;
constexpr int GROUP = 4 * WARP, WORKERS = 2 * GROUP, PART = 64, LINE = 64, BOXES = WIDTH / LINE;
constexpr int HELD = PASS == FORWARD ? 1 : 2, RESULTS = PASS == KEYS ? 2 : 1;
// The widest keys' gradients would not fit into registers, so there the warpgroups halve the channels of one part.
constexpr int PARTS = PASS == KEYS && WIDTH > 128 ? 1 : 2;
constexpr int LEAD = PASS == KEYS ? 2 : 8;  // So many steps before the end of a task, the next is claimed.
static_assert(THREADS == WORKERS + GROUP && sizeof(Tile) == 32, "");

// Lines of 128 bytes, swizzled.
template <int ROWS> using Rows = T[BOXES][ROWS][LINE];

struct Shared {
  Rows<PART> held[BUFFERS][HELD][PARTS];
  Rows<STEP> slots[SLOTS];
  float numbers[PASS == KEYS ? SLOTS : 1][STEP];  // A query's log-sum-exp travels with q, and its delta with dout.
  Tile tasks[BUFFERS];
  u64 full[SLOTS], empty[SLOTS], announced[BUFFERS], loaded[BUFFERS], written[BUFFERS], stored[BUFFERS], wanted;
};

static_assert(sizeof(Shared) + 1024 <= 227 * 1024, "");

// How the heads form units. A unit of queries is one head, or two that share their keys and take the same
// 64 rows, which wastes less of a short sequence. A unit of keys is one key head with `each` of its query heads.
struct Heads {
  int count, group, each;

  INLINE bool paired() const { return PASS != KEYS && each == 2; }
  INLINE int row(const Tile& task, int part) const { return task.first + (paired() ? 0 : part * PART); }
  INLINE int head(const Tile& task, int part) const { return paired() ? 2 * task.unit + part : task.unit; }
};

struct Maps {
  const TensorMap *held[2], *passing[2], *results[2], *out;
};

INLINE void await(const u64& signal, u32 parity) { wait_signal(shared_address(&signal), parity); }
INLINE void arrive(const u64& signal) { arrive(shared_address(&signal)); }

INLINE void claim_tasks(Shared& shared, Schedule& schedule, Heads heads, const Maps& maps) {
  const u32 units = heads.count / heads.each, count = schedule.count * units;
  const Tile* tiles = schedule.tiles;
  Turn<BUFFERS> turn;
  for (u32 index = blockIdx.x, parity = 0;; parity ^= 1, turn.advance()) {
    Tile task = {};
    task.unit = -1;
    if (index < count) {
      task = tiles[index / units];
      task.unit = index % units, task.key_head = u32(task.unit * heads.each) / heads.group;
    }
    await(shared.stored[turn.stage], turn.parity ^ 1);
    shared.tasks[turn.stage] = task;
    arrive(shared.announced[turn.stage]);
    if (task.unit < 0) return;
    const u32 loaded = shared_address(&shared.loaded[turn.stage]);
    arrive_and_expect(loaded, sizeof(shared.held[0]));
    UNROLL for (int i = 0; i < HELD; ++i) {
      _Pragma("unroll 1") for (int part = 0; part < PARTS; ++part) {
        const int row = heads.row(task, part), head = PASS == KEYS ? task.key_head : heads.head(task, part);
        UNROLL for (int box = 0; box < BOXES; ++box) {
          load_rows(shared_address(shared.held[turn.stage][i][part][box]), *maps.held[i], row, task.end, head, box * LINE, loaded);
        }
      }
    }
    // A task that is claimed early may be one that another block would have been free for, and those of keys are long.
    await(shared.wanted, parity);
    index = gridDim.x + atomicInc(&schedule.taken, count - 1);
  }
}

// The steps of a task. Those of keys go through the queries once for each head.
struct Steps {
  int start, stop, row, head, left;

  INLINE Steps(const Tile& task, Heads heads)
      : start(task.start), stop(task.stop), row(start), head(PASS == KEYS ? task.unit * heads.each : task.key_head),
        left(larger(1, int(ceil_div<u32>(stop - start, STEP))) * (PASS == KEYS ? heads.each : 1)) {}  // At least one, over zeros.

  INLINE void advance() {
    --left, row += STEP;
    if (row >= stop) row = start, ++head;
  }
};

// False if there is no more work.
INLINE bool read_task(Shared& shared, Turn<BUFFERS> turn, Tile& task) {
  await(shared.announced[turn.stage], turn.parity);
  task = shared.tasks[turn.stage];
  return task.unit >= 0;
}

INLINE void fill_ring(Shared& shared, Heads heads, const Maps& maps) {
  Turn<SLOTS> ring;
  const auto open_slot = [&] {
    await(shared.empty[ring.stage], ring.parity ^ 1);
    arrive_and_expect(shared_address(&shared.full[ring.stage]), sizeof(shared.slots[0]));
  };
  const auto load_part = [&](int at, const TensorMap& map, int row, int end, int head) {
    UNROLL for (int box = 0; box < BOXES; ++box) {
      load_rows(shared_address(shared.slots[ring.stage][box][at]), map, row, end, head, box * LINE, shared_address(&shared.full[ring.stage]));
    }
  };
  Tile task;
  for (Turn<BUFFERS> turn; read_task(shared, turn, task); turn.advance()) {
    for (int part = 0; part < PARTS && PASS == QUERIES; ring.advance()) {
      open_slot();
      UNROLL for (int at = 0; at < STEP; at += PART, ++part) load_part(at, *maps.out, heads.row(task, part), task.end, heads.head(task, part));
    }
    Steps steps(task, heads);
    _Pragma("unroll 1") for (const int lead = smaller(steps.left, LEAD); steps.left > 0; steps.advance()) {
      if (steps.left == lead) arrive(shared.wanted);
      UNROLL for (int i = 0; i < 2; ++i, ring.advance()) {
        open_slot();
        UNROLL for (int at = 0; at < STEP; at += PART) load_part(at, *maps.passing[i], steps.row + at, steps.stop, steps.head);
      }
    }
  }
}

// `numbers` are two arrays [heads, tokens], whose rows begin anywhere, which the copy engine does not allow.
INLINE void add_numbers(Shared& shared, Heads heads, const float* const (&numbers)[2], int tokens) {
  const int lane = threadIdx.x % WARP;
  Turn<SLOTS> ring;
  Tile task;
  for (Turn<BUFFERS> turn; read_task(shared, turn, task); turn.advance()) {
    _Pragma("unroll 1") for (Steps steps(task, heads); steps.left > 0; steps.advance()) {
      const i64 first = i64(steps.head) * tokens + steps.row + lane;
      float values[2][STEP / WARP];
      UNROLL for (int i = 0; i < 2; ++i) {
        UNROLL for (int at = 0; at < STEP; at += WARP) values[i][at / WARP] = steps.row + at + lane < steps.stop ? numbers[i][first + at] : 0;
      }
      UNROLL for (int i = 0; i < 2; ++i, ring.advance()) {
        await(shared.empty[ring.stage], ring.parity ^ 1);
        UNROLL for (int at = 0; at < STEP; at += WARP) shared.numbers[ring.stage][at + lane] = values[i][at / WARP];
        arrive(shared.full[ring.stage]);
      }
    }
  }
}

INLINE void store_results(Shared& shared, Heads heads, const Maps& maps) {
  Tile task;
  for (Turn<BUFFERS> turn; read_task(shared, turn, task); turn.advance()) {
    await(shared.written[turn.stage], turn.parity);
    UNROLL for (int i = 0; i < RESULTS; ++i) {
      _Pragma("unroll 1") for (int part = 0; part < PARTS; ++part) {
        const int row = heads.row(task, part), head = heads.head(task, part);
        UNROLL for (int box = 0; box < BOXES; ++box) {
          store_rows(shared_address(shared.held[turn.stage][i][part][box]), *maps.results[i], row, task.end, head, box * LINE);
        }
      }
    }
    finish_stores();
    arrive(shared.stored[turn.stage]);
  }
}

// A worker's view of the ring. Every worker waits for every slot, and releases it.
struct Ring {
  Shared& shared;
  Turn<SLOTS> turn;

  INLINE int take() {
    const int slot = turn.stage;
    await(shared.full[slot], turn.parity);
    turn.advance();
    return slot;
  }
  // One lane speaks for its warp, but for slots with numbers, which racecheck would then take for a race.
  INLINE void release(int slot) const {
    if constexpr (PASS != KEYS) __syncwarp();
    if (PASS == KEYS || threadIdx.x % WARP == 0) arrive(shared.empty[slot]);
  }
};

// `read_task` for a worker. The shuffles tell the compiler that all lanes have the same.
INLINE bool next_task(Shared& shared, Turn<BUFFERS> turn, Tile& task) {
  read_task(shared, turn, task);
  const auto share = [](int& value) { value = __shfl_sync(ALL_LANES, value, 0); };
  share(task.first), share(task.end), share(task.start), share(task.stop), share(task.shift), share(task.unit);
  return task.unit >= 0;
}

// Runs a block, in which each of the two warpgroups calls work(shared, its number).
template <class Work>
INLINE void run_block(Schedule& schedule, Heads heads, const Maps& maps, const float* const (&numbers)[2], int tokens, Work work) {
  u8* start = dynamic_shared<u8>();
  Shared& shared = *reinterpret_cast<Shared*>(start + (-shared_address(start) & 1023));  // As the swizzle needs.
  if (threadIdx.x == 0) {
    for (u64& signal : shared.full) create_signal(shared_address(&signal), PASS == KEYS ? 1 + WARP : 1);
    for (u64& signal : shared.empty) create_signal(shared_address(&signal), PASS == KEYS ? WORKERS : WORKERS / WARP);
    for (u64& signal : shared.announced) create_signal(shared_address(&signal), 1);
    for (u64& signal : shared.loaded) create_signal(shared_address(&signal), 1);
    for (u64& signal : shared.written) create_signal(shared_address(&signal), WORKERS);
    for (u64& signal : shared.stored) create_signal(shared_address(&signal), 1);
    create_signal(shared_address(&shared.wanted), 1);
  }
  __syncthreads();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  if (warp < WORKERS / WARP) {
    claim_registers<232>();
    work(shared, warp / 4);
  } else {
    keep_registers<40>();
    const int role = warp - WORKERS / WARP;
    const bool leads = threadIdx.x % WARP == 0;
    if (role == 0 && leads) claim_tasks(shared, schedule, heads, maps);
    if (role == 1 && leads) fill_ring(shared, heads, maps);
    if (role == 2 && leads) store_results(shared, heads, maps);
    if (role == 3 && PASS == KEYS) add_numbers(shared, heads, numbers, tokens);
  }
}
