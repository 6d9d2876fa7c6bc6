// Moving N elements at once. N is a power of two, and addresses are aligned to the smaller of
// N elements and 16 bytes.

// N values in fp32 registers.
template <int N> struct Floats {
  float at[N];
  INLINE float& operator[](int i) { return at[i]; }
  INLINE const float& operator[](int i) const { return at[i]; }
};

// N elements as they lie in memory. Holding a 16-bit row this way takes half the registers.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packed {
  static constexpr int WORDS = sizeof(T) * N / 4;
  u32 word[WORDS];

  INLINE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(word[i]);
    } else {
      return unpack_pair<T>(word[i / 2], i % 2);
    }
  }
};

template <class T> struct Packed<T, 1> {
  T value;
  INLINE float operator[](int) const { return to_float(value); }
};

template <class T, int N> INLINE Floats<N> unpack(const Packed<T, N>& packed) {
  Floats<N> values;
  UNROLL for (int i = 0; i < N; ++i) values[i] = packed[i];
  return values;
}

template <class T, int N> INLINE Packed<T, N> pack(const Floats<N>& values) {
  Packed<T, N> packed;
  if constexpr (N == 1) {
    packed.value = from_float<T>(values[0]);
  } else if constexpr (sizeof(T) == 4) {
    UNROLL for (int i = 0; i < N; ++i) packed.word[i] = __float_as_uint(values[i]);
  } else {
    UNROLL for (int i = 0; i < N / 2; ++i) packed.word[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
  }
  return packed;
}

template <int N, class T> INLINE Packed<T, N> load_packed(const T* source) {
  return *reinterpret_cast<const Packed<T, N>*>(source);
}

template <int N, class T> INLINE void store_packed(T* target, const Packed<T, N>& packed) {
  *reinterpret_cast<Packed<T, N>*>(target) = packed;
}

template <int N, class T> INLINE Floats<N> load(const T* source) {
  return unpack(load_packed<N>(source));
}

template <int N, class T> INLINE void store(T* target, const Floats<N>& values) {
  store_packed(target, pack<T>(values));
}

// The block's dynamic shared memory: `shared_bytes` of the variant.
template <class T> INLINE T* dynamic_shared() {
#ifdef __CUDA_ARCH__
  extern __shared__ __align__(16) u8 dynamic_shared_bytes[];
#endif
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

// Starts copying N elements from global to shared memory, without holding registers for them.
template <int N, class T> INLINE void copy_async(T* shared, const T* global) {
#if __CUDA_ARCH__ >= 800
  constexpr int BYTES = sizeof(T) * N;
  if constexpr (BYTES >= 4) {
    const u32 target = u32(__cvta_generic_to_shared(shared));
    const char* source = reinterpret_cast<const char*>(global);
    if constexpr (BYTES >= 16) {
      UNROLL for (int at = 0; at < BYTES; at += 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target + at), "l"(source + at) : "memory");
      }
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(source), "n"(BYTES) : "memory");
    }
  } else
#endif
    store_packed(shared, load_packed<N>(global));
}

// Closes a group of this thread's copies.
INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most PENDING of this thread's groups are still under way.
template <int PENDING> INLINE void wait_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
