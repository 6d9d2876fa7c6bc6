// What the kernels for queries and keys share. A head has CHANNELS channels, of which the 2 * HALF
// from FIRST on are rotated. A *gap* is the distance between the two channels of a pair: HALF for
// half against half, 1 for neighbours, and something between for several sections. X_GAP is that of
// the input, Y_GAP of the result and TABLE_GAP of the tables. With PER_PAIR, these have one entry
// for each pair, which TABLE_STEP elements separate. The channels that are not rotated also go in
// pairs, at REST_GAP, or singly if that is 0.
//
// Mapping   The first blocks take the queries and the others the keys. LANES threads take a group
//           of HEADS heads of one token, which share its sines. Each thread has SLOTS slots of a
//           head. A slot is VEC pairs.
// Numerics  fp32, rounded once.
// Requires  Channels are adjacent, weights contiguous, and everything is aligned to VEC elements,
//           or to twice as many where a gap or a step mixes them. Results are contiguous as
//           [token, head, channel].

#include "row_reduce.cuh"

constexpr int GROUPS_OF_BLOCK = THREADS / LANES;

constexpr int PAIRS = REST_GAP ? CHANNELS / 2 : CHANNELS - HALF;

// The first channel of a pair.
template <int GAP> INLINE int first_of(int pair) { return pair + int(u32(pair) / GAP) * GAP; }

struct Place {
  int at;  // The first pair. Those that are not rotated count on from HALF.
  bool rotated, present, paired;

  INLINE explicit Place(int index) : at((index * LANES + threadIdx.x % LANES) * VEC) {
    present = SLOTS * LANES * VEC == PAIRS || at < PAIRS;
    rotated = 2 * HALF == CHANNELS ? present : at < HALF;
    paired = REST_GAP ? present : rotated;
  }

  INLINE bool is_rest() const { return 2 * HALF < CHANNELS && !rotated; }
  template <int GAP> INLINE int gap() const { return is_rest() ? REST_GAP : GAP; }
  template <int GAP> INLINE int among_rotated() const { return GAP == HALF ? at : first_of<GAP>(at); }

  // Of the slot's value j, where the partners' come last.
  template <int GAP> INLINE int channel(int j = 0) const {
    const int rest = (FIRST ? 0 : 2 * HALF) + first_of<REST_GAP ? REST_GAP : CHANNELS>(at - HALF) + j % VEC;
    const int turned = FIRST + among_rotated<GAP>() + (GAP == 1 ? 2 : 1) * (j % VEC);
    return (is_rest() ? rest : turned) + j / VEC * gap<GAP>();
  }
};

// A slot's values, the partners' last.
using Values = Floats<2 * VEC>;

// A slot as it lies in memory. What is absent reads as zero.
template <class Element, int GAP, bool MIXED = (GAP == 1 && VEC > 1)> struct Held {
  Packed<Element, VEC> low, high;

  INLINE void read_from(const Element* first, int gap, bool present, bool paired) {
    low = high = Packed<Element, VEC>{};
    if (present) low = load_packed<VEC>(first);
    if (paired) high = load_packed<VEC>(first + gap);
  }
  INLINE float operator[](int j) const { return j < VEC ? low[j] : high[j - VEC]; }
};

// One access takes all of it, since REST_GAP is then VEC.
template <class Element, int GAP> struct Held<Element, GAP, true> {
  Packed<Element, 2 * VEC> both;
  bool alternates;

  INLINE void read_from(const Element* first, int gap, bool present, bool) {
    both = Packed<Element, 2 * VEC>{};
    if (present) both = load_packed<2 * VEC>(first);
    alternates = gap == 1;
  }
  INLINE float operator[](int j) const { return alternates ? both[2 * (j % VEC) + j / VEC] : both[j]; }
};

template <class Element, int GAP>
INLINE void read(Held<Element, GAP>& held, const Element* head, const Place& slot, bool wanted = true) {
  held.read_from(head + slot.channel<GAP>(), slot.gap<GAP>(), wanted && slot.present, wanted && slot.paired);
}

template <int GAP> INLINE void write(T* head, const Place& slot, const Values& values) {
  T* first = head + slot.channel<GAP>();
  if constexpr (GAP == 1 && VEC > 1) {
    Values both;
    UNROLL for (int j = 0; j < 2 * VEC; ++j) both[j] = slot.is_rest() ? values[j] : values[j / 2 + j % 2 * VEC];
    if (slot.present) store(first, both);
  } else {
    Floats<VEC> low, high;
    UNROLL for (int j = 0; j < VEC; ++j) low[j] = values[j], high[j] = values[VEC + j];
    if (slot.present) store(first, low);
    if (slot.paired) store(first + slot.gap<GAP>(), high);
  }
}

// A slot's cosines or sines. A table with a step is read whole, from the even place before it.
struct Entries {
  Held<TABLE, PER_PAIR ? TABLE_STEP - 1 : TABLE_GAP> held;
  bool odd;

  INLINE void read(const TABLE* row, const Place& slot, bool wanted) {
    odd = TABLE_STEP == 2 && VEC > 1 && reinterpret_cast<u64>(row) / sizeof(TABLE) % 2;
    const int at = PER_PAIR ? slot.at * TABLE_STEP - odd : slot.among_rotated<TABLE_GAP>();
    held.read_from(row + at, PER_PAIR ? 1 : TABLE_GAP, wanted, wanted && !PER_PAIR);
  }
  INLINE float operator[](int j) const { return !PER_PAIR ? held[j] : odd ? held[VEC + j % VEC] : held[j % VEC]; }
};

struct Turn {
  Entries cos, sin;

  INLINE void read(const TABLE* cosines, const TABLE* sines, i64 row, const Place& slot, bool wanted) {
    cos.read(cosines + row, slot, wanted && slot.rotated);
    sin.read(sines + row, slot, wanted && slot.rotated);
  }

  template <bool TRANSPOSED, class Source> INLINE Values of(const Source& x, const Place& slot) const {
    Values y;
    UNROLL for (int low = 0, high = VEC; low < VEC; ++low, ++high) {
      const float into_low = TRANSPOSED ? sin[high] : -sin[low], into_high = TRANSPOSED ? -sin[low] : sin[high];
      y[low] = slot.rotated ? x[low] * cos[low] + x[high] * into_low : x[low];
      y[high] = slot.rotated ? x[high] * cos[high] + x[low] * into_high : x[high];
    }
    return y;
  }
};

// Of the tables' batch and position.
using RowStrides = Array<u32, 2>;

// Of the batch, the head and the position.
using Strides = Array<i64, 3>;

INLINE Strides either(bool first, const Strides& a, const Strides& b) {
  return {{first ? a[0] : b[0], first ? a[1] : b[1], first ? a[2] : b[2]}};
}

struct Group {
  u32 heads, groups, first, token, batch, position;
  bool exists;

  INLINE Group(u32 block, u32 heads, u32 tokens, u32 positions) : heads(heads), groups(ceil_div<u32>(heads, HEADS)) {
    const u32 index = block * GROUPS_OF_BLOCK + threadIdx.x / LANES;
    token = index / groups, first = index - token * groups;
    batch = token / positions, position = token - batch * positions;
    exists = token < tokens;
  }

  INLINE u32 head(int i) const { return first + i * groups; }
  INLINE bool has(int i) const { return exists && head(i) < heads; }
  INLINE i64 in(const Strides& strides, int i) const {
    return batch * strides[0] + head(i) * strides[1] + position * strides[2];
  }
  INLINE i64 row(const RowStrides& strides) const { return u64(batch) * strides[0] + u64(position) * strides[1]; }
  INLINE i64 out(int i) const { return (i64(token) * heads + head(i)) * CHANNELS; }
};
