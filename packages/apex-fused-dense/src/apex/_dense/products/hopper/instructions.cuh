// The instructions that the products need beside those of hopper.cuh. The tests' emulator has a model of each.

#include "hopper.cuh"

#ifdef __CUDA_ARCH__
// __byte_perm, without the step that clears the top bit of each choice.
INLINE u32 pick_bytes(u32 low, u32 high, u32 choices) {
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(choices));
  return low;
}

// Arrives at the same signal in the cluster's block `rank`.
INLINE void arrive_at(u32 signal, int rank) {
  asm volatile("{ .reg .b32 peer; mapa.shared::cluster.u32 peer, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [peer]; }"
               ::"r"(signal), "r"(rank) : "memory");
}

// Copies the map's box at (x, y), where x is the contiguous coordinate. Zeros stand for what lies outside.
INLINE void copy_box(u32 target, const TensorMap& map, int x, int y, u32 signal) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(target), "l"(&map), "r"(x), "r"(y), "r"(signal) : "memory");
}

// The same into both blocks of a cluster, each of which has its own signal.
INLINE void copy_box_to_both(u32 target, const TensorMap& map, int x, int y, u32 signal) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(target), "l"(&map), "r"(x), "r"(y), "r"(signal), "h"(u16(3)) : "memory");
}

// Stores what L2 should evict first, and so keeps the factors there.
template <class T> INLINE void store_streaming(T* target, const Packed<T, 8>& values) {
  const u32* word = values.word;
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]));
}

// Waits for the products that were started, after which `sums` may be read.
INLINE void finish_products(float (&sums)[128]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  UNROLL for (int i = 0; i < 128; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

#define TEN(tens) \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define MULTIPLY(type)                                                           \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0;"                      \
               "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" \
               TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)                          \
               "%60, %61, %62, %63}, %64, %65, add, 1, 1, 0, %67; }"             \
               : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)               \
               : "l"(left), "l"(right), "r"(int(add)), "n"(int(BY_ROWS)))

// A warpgroup starts sums [64, 128] (+)= left [64, 16] @ right [16, 128]. The rows of `left` are
// contiguous, and so are the columns of `right`, or with BY_ROWS its rows. The assembler refuses
// the instruction for 256 columns in a block of 512 threads.
template <class T, bool BY_ROWS> INLINE void multiply(float* sums, u64 left, u64 right, bool add) {
  if constexpr (Same<T, bf16>::value) {
    MULTIPLY("bf16");
  } else {
    MULTIPLY("f16");
  }
}
#undef MULTIPLY

#define SUMS_128 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63"
#define SUMS_144 SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUMS_160 SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_176 SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SUMS_192 SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_208 SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define SUMS_224 SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define SUMS_240 SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define SUMS_256 SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define MULTIPLY(type, height)                                                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #height "k16.f32." \
               type "." type " {" SUMS_##height "}, %128, %129, 1, 1, 1, %130, 0;"                            \
               : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), SIXTEEN(64), SIXTEEN(80), SIXTEEN(96), SIXTEEN(112) \
               : "l"(right), "l"(left), "n"(int(BY_ROWS)))
#define CASE(height)                                                       \
  if constexpr (HEIGHT == height && Same<T, bf16>::value) MULTIPLY("bf16", height); \
  if constexpr (HEIGHT == height && Same<T, f16>::value) MULTIPLY("f16", height);

// The same for sums [64, HEIGHT] += the transpose of left [HEIGHT, 16] @ right [16, 64], in a block of at most 384 threads.
template <class T, bool BY_ROWS, int HEIGHT> INLINE void multiply_turned(float* sums, u64 right, u64 left) {
  CASE(128) CASE(144) CASE(160) CASE(176) CASE(192) CASE(208) CASE(224) CASE(240) CASE(256)
}
#undef CASE
#undef MULTIPLY
#undef SIXTEEN
#undef FOUR
#undef TEN
#endif
