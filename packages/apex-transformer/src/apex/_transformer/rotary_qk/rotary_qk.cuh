// What the kernels for queries and keys share. A head has CHANNELS channels, of which channel
// i < HALF is paired with i + HALF. Those from 2 * HALF on are not rotated.
//
// Mapping   The first blocks take the queries and the others the keys. LANES threads take a group
//           of HEADS heads of one token, which share its sines. Each thread has SLOTS slots of a
//           head. A slot is a vector and its partner, or one vector that is not rotated.
// Numerics  fp32, rounded once.
// Requires  Channels are adjacent, tables and weights contiguous, and everything is aligned to VEC
//           elements. Results are contiguous as [token, head, channel].

#include "row_reduce.cuh"

constexpr int GROUPS_OF_BLOCK = THREADS / LANES;

struct Place {
  int channel;
  bool rotated, present;

  INLINE explicit Place(int index) {
    const int at = (index * LANES + threadIdx.x % LANES) * VEC;
    const bool whole = SLOTS * LANES * VEC == CHANNELS - HALF;
    present = whole || at < CHANNELS - HALF;
    rotated = 2 * HALF == CHANNELS ? present : at < HALF;
    channel = rotated ? at : at + HALF;
  }
};

// A slot's values, the partner's last.
using Values = Floats<2 * VEC>;

// A slot as it lies in memory. What is absent reads as zero.
template <class Element> struct Held {
  Packed<Element, VEC> low, high;

  INLINE void read(const Element* head, const Place& slot, bool wanted = true) {
    low = high = Packed<Element, VEC>{};
    if (wanted && slot.present) low = load_packed<VEC>(head + slot.channel);
    if (wanted && slot.rotated) high = load_packed<VEC>(head + slot.channel + HALF);
  }
  INLINE float operator[](int j) const { return j < VEC ? low[j] : high[j - VEC]; }
};

INLINE void write(T* head, const Place& slot, const Values& values) {
  Floats<VEC> low, high;
  UNROLL for (int j = 0; j < VEC; ++j) low[j] = values[j], high[j] = values[VEC + j];
  if (slot.present) store(head + slot.channel, low);
  if (slot.rotated) store(head + slot.channel + HALF, high);
}

struct Turn {
  Held<TABLE> cos, sin;

  INLINE void read(const TABLE* cosines, const TABLE* sines, u32 row, const Place& slot, bool wanted) {
    cos.read(cosines + i64(row) * 2 * HALF, slot, wanted && slot.rotated);
    sin.read(sines + i64(row) * 2 * HALF, slot, wanted && slot.rotated);
  }

  template <bool TRANSPOSED, class Source> INLINE Values of(const Source& x, const Place& slot) const {
    Values y;
    UNROLL for (int low = 0, high = VEC; low < VEC; ++low, ++high) {
      const float into_low = TRANSPOSED ? sin[high] : -sin[low], into_high = TRANSPOSED ? -sin[low] : sin[high];
      y[low] = slot.rotated ? x[low] * cos[low] + x[high] * into_low : x[low];
      y[high] = slot.rotated ? x[high] * cos[high] + x[low] * into_high : 0.0f;
    }
    return y;
  }
};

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
  INLINE i64 out(int i) const { return (i64(token) * heads + head(i)) * CHANNELS; }
};
