// Carries a state, or its gradient, through the chunks of one sequence and head.
//
// The columns of v never meet. So a *worker*, one warp, keeps 16 of them in registers as S^T, where
// each product's result is the next one's left factor, and it waits for no other worker. The
// block's last four warps only copy, STAGES - 1 chunks ahead. All meet once for each chunk.
//
// Where tokens repeat, E and M beta E nearly cancel, as do U and M^T beta U. So those left factors
// are split, and lose no digits.

#include "chunks.cuh"

constexpr int COPIERS = 128, WORKERS = (THREADS - COPIERS) / WARP, COLS = 16 * WORKERS;
using ValueTile = Tile<CHUNK, 1>;

struct alignas(16) Stage {
  T k[CHUNK * WIDTH], q[CHUNK * WIDTH], triangles[CHUNK * CHUNK];
  float e[CHUNK], f[CHUNK], beta[CHUNK];
  T values[COLS / 8 * ValueTile::PITCH];  // Of v or dO. The outputs take the place of v.
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES, "");

// Workers and copiers call this from different places, which __syncthreads does not allow.
INLINE void meet() {
#ifdef __CUDA_ARCH__
  asm volatile("barrier.sync 0;" ::: "memory");
#else
  __syncthreads();
#endif
}

INLINE void step_forward(Block (&state)[KEY_BLOCKS], Stage& stage, int worker, float scale, Strip* kept) {
  const Tile<CHUNK> k{stage.k}, q{stage.q}, triangles{stage.triangles};
  const ValueTile values{stage.values};
  Block r[BLOCKS] = {}, o[BLOCKS] = {};
  UNROLL for (int i = 0; i < KEY_BLOCKS; ++i) {
    const Left s = state[i].rounded();
    if constexpr (!BACKWARD) {
      UNROLL for (int t = 0; t < BLOCKS; ++t) o[t].add(s, q.right_t(t, i));
    } else {
      Tile<16>{kept->state}.write(0, i, s);
    }
    UNROLL for (int t = 0; t < BLOCKS; ++t) r[t].add(s, k.right_t(t, i));
    state[i] = state[i] * stage.e[CHUNK - 1];
  }
  UNROLL for (int t = 0; t < BLOCKS; ++t) {
    r[t] = widened(values.left_t(t, worker)) + r[t] * (by_col(stage.e + 16 * t) * -1.0f);
    if constexpr (!BACKWARD) o[t] = o[t] * (by_col(stage.e + 16 * t) * scale);
  }
  UNROLL for (int j = BLOCKS - 1; j >= 0; --j) {
    const Split written(r[j] * by_col(stage.beta + 16 * j));
    UNROLL for (int t = j; t < BLOCKS; ++t) written.add_product_to(r[t], triangles.right<STRICTLY_UPPER>(j, t));
  }
  UNROLL for (int j = 0; j < BLOCKS; ++j) {
    const Block n = r[j] * by_col(stage.beta + 16 * j);
    const Left decayed = (n * by_col(stage.f + 16 * j)).rounded();
    UNROLL for (int i = 0; i < KEY_BLOCKS; ++i) state[i].add(decayed, k.right(j, i));
    if constexpr (!BACKWARD) {
      UNROLL for (int t = j; t < BLOCKS; ++t) o[t].add(n.rounded(), triangles.right_t<LOWER>(t, j));
    } else {
      Tile<16>{kept->tokens}.write(0, j, r[j].rounded());
    }
  }
  if constexpr (!BACKWARD) {  // O^T turns into O on its way through shared memory.
    __syncwarp();
    UNROLL for (int t = 0; t < BLOCKS; ++t) values.write(t, worker, o[t].rounded());
    __syncwarp();
    Left turned[BLOCKS];
    UNROLL for (int t = 0; t < BLOCKS; ++t) turned[t] = values.left_t(t, worker);
    __syncwarp();
    UNROLL for (int t = 0; t < BLOCKS; ++t) values.write(t, worker, turned[t]);
  }
}

INLINE void step_backward(Block (&state)[KEY_BLOCKS], Stage& stage, int worker, float scale, Strip* kept) {
  const Tile<CHUNK> k{stage.k}, q{stage.q}, triangles{stage.triangles};
  Block y[BLOCKS] = {};
  UNROLL for (int i = 0; i < KEY_BLOCKS; ++i) {
    const Left s = state[i].rounded();
    Tile<16>{kept->state}.write(0, i, s);
    UNROLL for (int t = 0; t < BLOCKS; ++t) y[t].add(s, k.right_t(t, i));
    state[i] = state[i] * stage.e[CHUNK - 1];
  }
  UNROLL for (int t = 0; t < BLOCKS; ++t) {
    const Left d_o = ValueTile{stage.values}.left_t(t, worker);
    const Left decayed = (widened(d_o) * (by_col(stage.e + 16 * t) * scale)).rounded();
    UNROLL for (int i = 0; i < KEY_BLOCKS; ++i) state[i].add(decayed, q.right(t, i));
    y[t] = y[t] * by_col(stage.f + 16 * t);
    UNROLL for (int j = 0; j <= t; ++j) y[j].add(d_o, triangles.right<LOWER>(t, j));
  }
  UNROLL for (int t = 0; t < BLOCKS; ++t) {
    const Split u(y[t] * by_col(stage.beta + 16 * t));
    UNROLL for (int j = 0; j <= t; ++j) u.add_product_to(y[j], triangles.right_t<STRICTLY_UPPER>(j, t));
  }
  UNROLL for (int t = BLOCKS - 1; t >= 0; --t) {
    Tile<16>{kept->tokens}.write(0, t, y[t].rounded());
    const Left erased = (y[t] * (by_col(stage.e + 16 * t) * by_col(stage.beta + 16 * t) * -1.0f)).rounded();
    UNROLL for (int i = 0; i < KEY_BLOCKS; ++i) state[i].add(erased, k.right(t, i));
  }
}

// A block's share: `cols` columns of one head of one sequence. With fewer than COLS, some workers rest.
struct Scan {
  Layout layout;
  int heads, sequence, head, first_col, cols;
  bool reversed;
  Span span = layout.sequence(sequence);
  int steps = ceil_div(span.count, CHUNK), first_slot = layout.first_slot(sequence);

  INLINE int chunk(int step) const { return reversed ? steps - 1 - step : step; }

  // `values` is this head's first token of v or dO.
  INLINE void copy(const Keys* all_keys, const Mixing* all_mixing, const T* values, i64 stride, T* o) const {
    Stage* stages = dynamic_shared<Stage>();
    const int thread = threadIdx.x - WORKERS * WARP;
    _Pragma("unroll 1") for (int step = 1 - STAGES; step < steps + !BACKWARD; ++step) {
      const int next = step + STAGES - 1;
      Stage& stage = stages[next % STAGES];
      if (step >= 0) wait_copies<STAGES - 2>(), meet();
      if (!BACKWARD && step > 0) {  // A thread empties the very pieces that it then fills.
        const Span done = span.chunk(step - 1);
        T* first = o + layout.place(done, heads, head) * VALUE_WIDTH + first_col;
        UNROLL for (int i = 0; i < CHUNK; i += COPIERS / (COLS / 8)) {
          const int row = i + thread / (COLS / 8), place = thread % (COLS / 8);
          const Piece piece = load_packed<8>(ValueTile{stage.values}.piece(row, place));
          if (row < done.count && 8 * place < cols) store_packed(first + i64(row) * heads * VALUE_WIDTH + 8 * place, piece);
        }
      }
      if (next < steps) {
        const i64 item = i64(first_slot + chunk(next)) * heads + head;
        const Keys& keys = all_keys[item / GROUP];
        if (thread % (COLS / 8) * 8 < cols) copy_rows<COLS, COPIERS>(ValueTile{stage.values}, values + chunk(next) * CHUNK * stride + first_col, stride, span.chunk(chunk(next)).count, thread);
        copy_bytes<sizeof keys.k, COPIERS>(stage.k, keys.k, thread);
        if (!BACKWARD || reversed) copy_bytes<sizeof keys.q, COPIERS>(stage.q, keys.q, thread);
        copy_bytes<sizeof stage.triangles + 3 * sizeof stage.e, COPIERS>(stage.triangles, all_mixing + item, thread);
      }
      commit_copies();
    }
  }

  // States are fp32 [sequences, heads, WIDTH, VALUE_WIDTH]. Either may be null.
  INLINE void work(const float* before, float* after, Strip* strips, float scale) const {
    Stage* stages = dynamic_shared<Stage>();
    const int worker = threadIdx.x / WARP, col = first_col + 16 * worker;
    if (16 * worker >= cols) return;
    const i64 corner = (i64(sequence) * heads + head) * WIDTH * VALUE_WIDTH + col + own_col() * VALUE_WIDTH + own_row();
    const auto offset = [](int i) { return (i / 8 * 16 + i % 8 / 4 * 8 + i % 2) * VALUE_WIDTH + i / 2 % 2 * 8; };
    Block state[KEY_BLOCKS] = {};
    if (before) {
      UNROLL for (int i = 0; i < 8 * KEY_BLOCKS; ++i) state[i / 8].at[i % 8] = (before + corner)[offset(i)];
    }
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
      Strip* kept = strips + 2 * ((i64(first_slot + chunk(step)) * heads + head) * (VALUE_WIDTH / 16) + col / 16) + reversed;
      meet();
      if (BACKWARD && reversed) step_backward(state, stages[step % STAGES], worker, scale, kept);
      else step_forward(state, stages[step % STAGES], worker, scale, kept);
    }
    if constexpr (!BACKWARD) meet();
    if (after) {
      UNROLL for (int i = 0; i < 8 * KEY_BLOCKS; ++i) (after + corner)[offset(i)] = state[i / 8].at[i % 8];
    }
  }
};
