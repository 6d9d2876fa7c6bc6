// The multi-tensor traversal: each block takes one tile of one tensor, from each of LISTS lists.
//
// The table of addresses travels in the kernel's parameters. It is thus written anew for every
// launch, needs no copy to the device, and is recorded whole by a CUDA graph.
//
// Mapping   A thread owns GROUPS runs of VEC elements. Alignment changes how they are moved, but
//           not who owns them, so no sum depends on an address.
// Requires  List i holds elements of type Ti. Bit i of READS and of WRITES says what is done to it.
//           The tensors at one position are dense, and lie in memory in the same order.

#include "merge.cuh"

#define TILE_PARAMETERS                                                \
  Array<char*, LISTS * CAPACITY> addresses, Array<i64, CAPACITY> sizes, \
      Array<int, CAPACITY> first_blocks, Array<int, CAPACITY> indices, float* partials
#define TILE_ARGUMENTS addresses, sizes, first_blocks, indices, partials

constexpr int ITEMS = VEC * GROUPS;
constexpr int TILE = THREADS * ITEMS;

template <int LIST> struct ElementOf;
template <> struct ElementOf<0> { using Type = T0; };
template <> struct ElementOf<1> { using Type = T1; };
template <> struct ElementOf<2> { using Type = T2; };
template <> struct ElementOf<3> { using Type = T3; };
template <> struct ElementOf<4> { using Type = T4; };
template <int LIST> using Element = typename ElementOf<LIST>::Type;

class Tile {
 public:
  float at[LISTS][ITEMS];  // This thread's elements. Those past the tensor's end are zero.
  int index;               // The tensor's position in the caller's lists.
  i64 start;               // The tile's first element in the tensor.

  INLINE Tile(const Array<char*, LISTS * CAPACITY>& addresses, const Array<i64, CAPACITY>& sizes,
              const Array<int, CAPACITY>& first_blocks, const Array<int, CAPACITY>& indices,
              float* partials)
      : partials(partials) {
    int slot = 0;  // The last tensor that starts at or before this block.
    UNROLL for (int span = CAPACITY; span > 1; span -= span / 2) {
      if (first_blocks[slot + span / 2] <= int(blockIdx.x)) slot += span / 2;
    }
    index = indices[slot];
    start = i64(int(blockIdx.x) - first_blocks[slot]) * TILE;
    count = int(smaller<i64>(sizes[slot] - start, TILE));
    UNROLL for (int list = 0; list < LISTS; ++list) base[list] = addresses[list * CAPACITY + slot];
    whole = count == TILE && aligned<0>();
    if (whole) {
      read<0, true>();
    } else {
      read<0, false>();
    }
  }

  // Where this thread's item `i` lies in the tile.
  static INLINE int offset(int i) { return (i / VEC * THREADS + threadIdx.x) * VEC + i % VEC; }
  INLINE bool has(int i) const { return offset(i) < count; }

  INLINE void write_back() const {
    if (whole) {
      write<0, true>();
    } else {
      write<0, false>();
    }
  }

  // Merges the threads' values into this block's entry of the partial norms.
  template <int N> INLINE void contribute(Floats<N> values) const {
    values = RowReducer<THREADS>().reduce(values, Merge());
    if (threadIdx.x == 0) store(partials + i64(blockIdx.x) * N, values);
  }

 private:
  char* base[LISTS];
  float* partials;
  int count;
  bool whole;

  template <int LIST> INLINE Element<LIST>* address(int i) const {
    auto* tensor = reinterpret_cast<Element<LIST>*>(base[LIST]);
#if __CUDA_ARCH__ && (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1102)
    __builtin_assume(__isGlobal(tensor));  // Not inferred for a pointer out of a table.
#endif
    return tensor + start + offset(i);
  }

  template <int LIST> INLINE bool aligned() const {
    if constexpr (LIST == LISTS) {
      return true;
    } else {
      const bool fits = u64(base[LIST]) % alignof(Packed<Element<LIST>, VEC>) == 0;
      return (fits || !((READS | WRITES) >> LIST & 1)) & aligned<LIST + 1>();
    }
  }

  template <int LIST, bool WHOLE> INLINE void read() {
    if constexpr (LIST < LISTS) {
      UNROLL for (int run = 0; run < ITEMS; run += VEC) {
        Floats<VEC> values = {};
        if constexpr ((READS >> LIST & 1) && WHOLE) {
          values = load<VEC>(address<LIST>(run));
        } else if constexpr (READS >> LIST & 1) {
          UNROLL for (int i = 0; i < VEC; ++i) {
            if (has(run + i)) values[i] = to_float(address<LIST>(run)[i]);
          }
        }
        UNROLL for (int i = 0; i < VEC; ++i) at[LIST][run + i] = values[i];
      }
      read<LIST + 1, WHOLE>();
    }
  }

  template <int LIST, bool WHOLE> INLINE void write() const {
    if constexpr (LIST < LISTS) {
      if constexpr (WRITES >> LIST & 1) {
        UNROLL for (int run = 0; run < ITEMS; run += VEC) {
          Floats<VEC> values;
          UNROLL for (int i = 0; i < VEC; ++i) values[i] = at[LIST][run + i];
          if constexpr (WHOLE) {
            store(address<LIST>(run), values);
          } else {
            UNROLL for (int i = 0; i < VEC; ++i) {
              if (has(run + i)) address<LIST>(run)[i] = from_float<Element<LIST>>(values[i]);
            }
          }
        }
      }
      write<LIST + 1, WHOLE>();
    }
  }
};
