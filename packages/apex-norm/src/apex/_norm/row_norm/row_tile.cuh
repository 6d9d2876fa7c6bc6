// The columns and rows that one thread of a row norm owns.
//
// A row is cut into parts of SPAN columns: one part, one for each block of a CLUSTER, or (PASS is
// not WHOLE) one for each blockIdx.y. ROW_THREADS threads share a part, VECS vectors each, and a
// block holds GROUPS rows at a time. FULL promises that the parts cover the row exactly.
//
// RAGGED rows are no multiple of VEC long, so they start between vector boundaries. Threads then
// keep to the boundaries of memory, and the columns shift under them. A block that visits several
// rows must step by a multiple of VEC rows, so that each thread meets the same columns every time.

#include "cluster_sum.cuh"

constexpr int GROUPS = THREADS / ROW_THREADS;
constexpr int SPAN = ROW_THREADS * VECS * VEC;

// A row too long for the chip takes two launches: GATHER sums each part, and FINISH merges them.
enum { WHOLE, GATHER, FINISH };

using Vector = Floats<VEC>;

struct Tile {
  int cols, lane, part_start, first;
  i64 lead_row, row_step;  // The block's first row, and the distance to its next.

  INLINE explicit Tile(int width) {
    cols = FULL ? SPAN * CLUSTER : width;
    lane = threadIdx.x % ROW_THREADS;
    part_start = (PASS == WHOLE ? blockIdx.x % CLUSTER : blockIdx.y) * SPAN;
    lead_row = i64(blockIdx.x / CLUSTER) * GROUPS;
    row_step = i64(gridDim.x / CLUSTER) * GROUPS;
    first = part_start + lane * VEC - shift(group());
  }

  INLINE static int group() { return GROUPS > 1 ? threadIdx.x / ROW_THREADS : 0; }
  INLINE int shift(int of_group) const { return RAGGED ? u32(lead_row + of_group) * cols % VEC : 0; }
  INLINE bool leads_row() const { return lane == 0 && part_start == 0; }
  INLINE int column(int v) const { return first + v * ROW_THREADS * VEC; }
  INLINE bool touches(int v) const { return FULL || column(v) < cols; }
  INLINE bool is_edge(int v) const { return RAGGED && (column(v) < 0 || column(v) + VEC > cols); }
  INLINE bool owns(int v, int i) const { return u32(column(v) + i) < u32(cols); }

  // Zeroes the elements that belong to a neighbouring row.
  INLINE Vector masked(int v, Vector values) const {
    if (is_edge(v)) {
      UNROLL for (int i = 0; i < VEC; ++i) values[i] = owns(v, i) ? values[i] : 0.0f;
    }
    return values;
  }

  template <class T> INLINE Packed<T, VEC> load_parameter(const T* parameter, int v) const {
    if constexpr (RAGGED) {
      Vector values;
      UNROLL for (int i = 0; i < VEC; ++i) values[i] = owns(v, i) ? to_float(parameter[column(v) + i]) : 0.0f;
      return pack<T>(values);
    }
    return touches(v) ? load_packed<VEC>(parameter + column(v)) : Packed<T, VEC>{};
  }

  template <class T> INLINE void write(T* matrix, i64 row, int v, const Vector& values) const {
    T* target = matrix + row * cols + first + v * ROW_THREADS * VEC;
    if (!is_edge(v)) return store(target, values);
    UNROLL for (int i = 0; i < VEC; ++i) {
      if (owns(v, i)) target[i] = from_float<T>(values[i]);
    }
  }
};

// Keeps the compiler from unpacking a held parameter outside the row loop, at twice the registers.
template <class T> INLINE Vector unpack_held(Packed<T, VEC>& packed) {
#ifdef __CUDA_ARCH__
  UNROLL for (int i = 0; i < packed.WORDS; ++i) asm volatile("" : "+r"(packed.word[i]));
#endif
  return unpack(packed);
}

// The factor on the normalized value.
INLINE float gain(float weight) { return !HAS_WEIGHT ? 1.0f : ZERO_CENTERED ? weight + 1.0f : weight; }

// A ring of STAGES rows of one matrix in shared memory. A thread reads only what it fetched
// itself, so no barrier guards it.
template <class T> struct Ring {
  const T* matrix;
  T* slots;

  // Takes its room from the front of `shared`.
  INLINE Ring(const T* source, u8*& shared, bool used = true)
      : matrix(source), slots(reinterpret_cast<T*>(shared) + threadIdx.x * VEC) {
    if (used) shared += sizeof(T) * STAGES * VECS * THREADS * VEC;
  }

  INLINE T* slot(int stage, int v) const { return slots + (stage * VECS + v) * THREADS * VEC; }
  INLINE void advance() {}
  INLINE Packed<T, VEC> read(int stage, int v) const { return load_packed<VEC>(slot(stage, v)); }

  INLINE void fetch(const Tile& tile, int stage, i64 row, i64 rows) const {
    const T* source = matrix + row * tile.cols + tile.first;
    // Only near the end of the matrix can a vector reach beyond it.
    const bool near_end = RAGGED && (rows - 1 - row) * tile.cols < VEC;
    UNROLL for (int v = 0; v < VECS; ++v) {
      const T* vector = source + v * ROW_THREADS * VEC;
      if (!tile.touches(v)) continue;
      if (near_end && tile.column(v) + VEC > tile.cols) {
        _Pragma("unroll 1") for (int i = 0; i < tile.cols - tile.column(v); ++i) slot(stage, v)[i] = vector[i];
      } else {
        copy_async<VEC>(slot(stage, v), vector);
      }
    }
  }
};

// The same in registers, for STAGES = 0: the row in use, and the next.
template <class T> struct Held {
  const T* matrix;
  Packed<T, VEC> current[VECS] = {}, next[VECS] = {};

  INLINE Held(const T* source, u8*&, bool = true) : matrix(source) {}

  INLINE void advance() {
    UNROLL for (int v = 0; v < VECS; ++v) current[v] = next[v];
  }
  INLINE Packed<T, VEC> read(int, int v) const { return current[v]; }

  INLINE void fetch(const Tile& tile, int, i64 row, i64) {
    UNROLL for (int v = 0; v < VECS; ++v) {
      if (tile.touches(v)) next[v] = load_packed<VEC>(matrix + row * tile.cols + tile.first + v * ROW_THREADS * VEC);
    }
  }
};

template <class T, bool IN_REGISTERS = STAGES == 0> struct Rows : Ring<T> { using Ring<T>::Ring; };
template <class T> struct Rows<T, true> : Held<T> { using Held<T>::Held; };

static_assert(STAGES > 0 || !RAGGED, "");
