// Splits a row of any length, at any address, into aligned 16-byte vectors and the few elements
// before and after them: its edges. An odd length therefore still gets wide accesses.

constexpr int VEC = 16 / sizeof(T);
using Vector = Packed<T, VEC>;

struct RowSpan {
  int head, vectors, edges;  // There are at most 2 * VEC - 2 edges.

  INLINE RowSpan(const T* row, int cols) {
    head = smaller(cols, int((0 - reinterpret_cast<u64>(row)) % 16 / sizeof(T)));
    vectors = u32(cols - head) / VEC;
    edges = cols - vectors * VEC;
  }
  // For a row that is known to be whole vectors.
  INLINE explicit RowSpan(int cols) : head(0), vectors(u32(cols) / VEC), edges(0) {}

  INLINE int vector_col(int vector) const { return head + vector * VEC; }
  INLINE int edge_col(int edge) const { return edge < head ? edge : edge + vectors * VEC; }
};

// A running maximum starts here and not at -inf, so that `x - maximum` is never inf - inf.
constexpr float LOWEST = -3.4028234663852886e38f;

// Subtracting before scaling keeps the digits of large, close values.
INLINE float exp_below(float x, float maximum) { return fast_exp2((x - maximum) * LOG2_E); }
