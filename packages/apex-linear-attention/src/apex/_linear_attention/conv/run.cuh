// What both kernels share: a thread's run of tokens, its taps, and its window of inputs.
//
// A warp takes WARP * VEC channels through STEPS consecutive tokens, GROUP at a time, and loads the
// next group while it computes. A block's warps take consecutive runs.

constexpr int HALO = WIDTH - 1, WARPS = THREADS / WARP;
static_assert(STEPS % GROUP == 0 && STEPS + HALO <= 64, "");
using Vector = Packed<T, VEC>;
using Values = Floats<VEC>;

// Where the sequences lie among the tokens from `start - HALO` to before `start + STEPS`.
struct Run {
  int start, end;  // Tokens from `end` on belong to no sequence.
  u64 begins = 0;

  // Without bounds, a sequence begins every `length` tokens.
  INLINE Run(int start, const int* bounds, int sequences, int tokens, int length) : start(start), end(tokens) {
    const int low = larger(start - HALO, 0), high = smaller(start + STEPS, tokens);
    if (!bounds) {
      for (i64 at = ceil_div<u32>(low, length) * length; at < high; at += length) mark(at);
      return;
    }
    end = smaller(bounds[sequences], tokens);
    int first = 0;
    for (int last = sequences; first < last;) {
      const int middle = (first + last) / 2;
      if (bounds[middle] < low) first = middle + 1; else last = middle;
    }
    for (; first < sequences && low <= bounds[first] && bounds[first] < high; ++first) mark(bounds[first]);
  }

  INLINE void mark(int token) { begins |= 1ull << (token - start + HALO); }
  INLINE bool begins_at(int step) const { return begins >> (step + HALO) & 1; }
  INLINE bool has(int step) const { return start + step >= 0 && start + step < end; }

  // Zeros for a token that belongs to no sequence.
  INLINE Vector read(const T* column, i64 stride, int step) const {
    return has(step) && step < STEPS ? load_packed<VEC>(column + (start + step) * stride) : Vector{};
  }
};

struct Window {
  Values taps[WIDTH], offset = {};
  Values inputs[WIDTH] = {};  // The latest last, and zeros for those before its sequence.
  int depth = HALO;           // How many tokens of that sequence came before it.

  INLINE Window(const W* weight, const W* bias, int channel) {
    UNROLL for (int i = 0; i < VEC; ++i) {
      UNROLL for (int j = 0; j < WIDTH; ++j) taps[j][i] = to_float(weight[i64(channel + i) * WIDTH + j]);
      if (bias) offset[i] = to_float(bias[channel + i]);
    }
  }

  INLINE void push(const Vector& x, bool begins) {
    UNROLL for (int j = 0; j < HALO; ++j) inputs[j] = inputs[j + 1];
    ++depth;
    if (begins) {
      depth = 0;
      UNROLL for (int j = 0; j < HALO; ++j) inputs[j] = {};
    }
    inputs[HALO] = unpack(x);
  }

  INLINE void fill(const Run& run, const T* column, i64 stride) {
    UNROLL for (int step = -HALO; step < 0; ++step) push(run.read(column, stride, step), run.begins_at(step));
  }

  INLINE Values sum() const {
    Values z = offset;
    UNROLL for (int j = 0; j < WIDTH; ++j) {
      UNROLL for (int i = 0; i < VEC; ++i) z[i] += taps[j][i] * inputs[j][i];
    }
    return z;
  }
};
