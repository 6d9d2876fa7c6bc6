// The multi-tensor traversal: each block takes one tile of one tensor, from each of LISTS lists.
//
// The table of addresses travels in the kernel's parameters. It is thus written anew for every
// launch, needs no copy to the device, and is recorded whole by a CUDA graph.
//
// Mapping   A thread owns GROUPS runs of VEC elements. Alignment changes how they are moved, but
//           not who owns them, so no sum depends on an address.
// Requires  List i holds elements of type Ti. Bit i of READS and of WRITES says what is done to it.
//           The tensors at one position are dense, and lie in memory in the same order.
//           Integers are held as their bits. A list of i32 has one word for each GROUP elements,
//           which a thread holds in the first item of each run.

#include "merge.cuh"
#include "narrow.cuh"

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
template <> struct ElementOf<5> { using Type = T5; };
template <int LIST> using Element = typename ElementOf<LIST>::Type;

template <class T>
constexpr bool IS_CODE = Same<T, i16>::value || Same<T, i8>::value || Same<T, u8>::value;

template <class T> INLINE u32 bits_at(const T* source) {
  if constexpr (sizeof(T) == 4) {
    return *reinterpret_cast<const u32*>(source);
  } else if constexpr (sizeof(T) == 2) {
    return *reinterpret_cast<const u16*>(source);
  } else {
    return *reinterpret_cast<const u8*>(source);
  }
}

template <class T> INLINE float item_of(const Packed<T, VEC>& run, int i) {
  if constexpr (IS_CODE<T>) {
    constexpr int EACH = 4 / sizeof(T);
    return __int_as_float(T(run.word[i / EACH] >> i % EACH * 32 / EACH));
  } else {
    return run[i];
  }
}

template <class T> INLINE void write_one(T* target, float value) {
  if constexpr (IS_CODE<T>) {
    *target = T(__float_as_int(value));
  } else {
    *target = from_float<T>(value);
  }
}

template <class T> INLINE void write_run(T* target, const Floats<VEC>& values) {
  if constexpr (IS_CODE<T>) {
    const auto pair = [&](int i) {
      return __byte_perm(__float_as_uint(values[i]), __float_as_uint(values[i + 1]),
                         sizeof(T) == 1 ? 0x40 : 0x5410);
    };
    Packed<T, VEC> packed;
    UNROLL for (int i = 0; i < packed.WORDS; ++i) {
      packed.word[i] = sizeof(T) == 1 ? __byte_perm(pair(4 * i), pair(4 * i + 2), 0x5410) : pair(2 * i);
    }
    store_packed(target, packed);
  } else {
    store(target, values);
  }
}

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
    unpack_runs<0>();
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
    if constexpr (Same<Element<LIST>, i32>::value) {
      return tensor + u64(start) / GROUP + u32(offset(i)) / GROUP;
    } else {
      return tensor + start + offset(i);
    }
  }

  template <int LIST> INLINE bool aligned() const {
    if constexpr (LIST == LISTS) {
      return true;
    } else if constexpr (Same<Element<LIST>, i32>::value) {
      return aligned<LIST + 1>();
    } else {
      const bool fits = u64(base[LIST]) % alignof(Packed<Element<LIST>, VEC>) == 0;
      return (fits || !((READS | WRITES) >> LIST & 1)) & aligned<LIST + 1>();
    }
  }

  // Leaves each run packed in its first items, so that it takes few registers until it is used.
  template <int LIST, bool WHOLE> INLINE void read() {
    if constexpr (LIST < LISTS) {
      using T = Element<LIST>;
      UNROLL for (int run = 0; run < ITEMS; run += VEC) {
        Packed<T, VEC> packed = {};
        if constexpr (Same<T, i32>::value) {
          if (WHOLE || has(run)) packed.word[0] = *address<LIST>(run);
        } else if constexpr ((READS >> LIST & 1) && WHOLE) {
          packed = load_packed<VEC>(address<LIST>(run));
        } else if constexpr (READS >> LIST & 1) {
          constexpr int EACH = 4 / sizeof(T);
          UNROLL for (int i = 0; i < VEC; ++i) {
            if (has(run + i)) packed.word[i / EACH] |= bits_at(address<LIST>(run) + i) << i % EACH * 32 / EACH;
          }
        }
        UNROLL for (int i = 0; i < packed.WORDS; ++i) at[LIST][run + i] = __uint_as_float(packed.word[i]);
      }
      read<LIST + 1, WHOLE>();
    }
  }

  template <int LIST> INLINE void unpack_runs() {
    if constexpr (LIST < LISTS) {
      UNROLL for (int run = 0; run < ITEMS; run += VEC) {
        Packed<Element<LIST>, VEC> packed;
        UNROLL for (int i = 0; i < packed.WORDS; ++i) packed.word[i] = __float_as_uint(at[LIST][run + i]);
        UNROLL for (int i = 0; i < VEC; ++i) at[LIST][run + i] = item_of(packed, i);
      }
      unpack_runs<LIST + 1>();
    }
  }

  template <int LIST, bool WHOLE> INLINE void write() const {
    if constexpr (LIST < LISTS) {
      if constexpr (WRITES >> LIST & 1) {
        UNROLL for (int run = 0; run < ITEMS; run += VEC) {
          Floats<VEC> values;
          UNROLL for (int i = 0; i < VEC; ++i) values[i] = at[LIST][run + i];
          if constexpr (Same<Element<LIST>, i32>::value) {
            const bool leads = threadIdx.x % (GROUP / VEC) == 0;
            if (leads && (WHOLE || has(run))) *address<LIST>(run) = __float_as_int(values[0]);
          } else if constexpr (WHOLE) {
            write_run(address<LIST>(run), values);
          } else {
            UNROLL for (int i = 0; i < VEC; ++i) {
              if (has(run + i)) write_one(address<LIST>(run) + i, values[i]);
            }
          }
        }
      }
      write<LIST + 1, WHOLE>();
    }
  }
};
