// The instructions that attention needs beside those of hopper.cuh. The tests' emulator has a model of each.

#include "hopper.cuh"

#ifdef __CUDA_ARCH__
// Copies 64 rows by 64 channels of a head. Zeros stand for the rows from `end` on. `driver.heads_map` explains the axes.
constexpr int FAR = 1 << 30;
INLINE void load_rows(u32 target, const TensorMap& map, int row, int end, int head, int channel, u32 signal) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
               ::"r"(target), "l"(&map), "r"(channel), "r"(FAR + row - end), "r"(head), "r"(end), "r"(FAR), "r"(signal) : "memory");
}

// The way back, which leaves the rows from `end` on as they are.
INLINE void store_rows(u32 source, const TensorMap& map, int row, int end, int head, int channel) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];"
               ::"r"(source), "l"(&map), "r"(channel), "r"(FAR + row - end), "r"(head), "r"(end), "r"(FAR) : "memory");
}

// Waits until this thread's stores have read their sources.
INLINE void finish_stores() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Closes a batch of products.
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING batches are under way.
template <int PENDING> INLINE void wait_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving what reads or writes these registers across this point.
template <int N> INLINE void pin(float (&values)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}
template <int N> INLINE void pin(u32 (&values)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

#define TEN(tens) \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define FOUR(how, i) how(sums[i]), how(sums[i + 1]), how(sums[i + 2]), how(sums[i + 3])
#define SIXTEEN(how, i) FOUR(how, i), FOUR(how, i + 4), FOUR(how, i + 8), FOUR(how, i + 12)
#define SUMS_64(how) SIXTEEN(how, 0), SIXTEEN(how, 16)
#define SUMS_128(how) SUMS_64(how), SIXTEEN(how, 32), SIXTEEN(how, 48)
#define NAMES_64 TEN() TEN(1) TEN(2) "%30, %31"
#define NAMES_128 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63"
#define TYPED(type, cols, how, operands, ...)                                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32." type "." type " {" NAMES_##cols "}, " operands ";" \
               : SUMS_##cols(how) : __VA_ARGS__)
#define MULTIPLY(cols, how, operands, ...)                                                               \
  if constexpr (COLS == cols && Same<T, bf16>::value) TYPED("bf16", cols, how, operands, __VA_ARGS__); \
  if constexpr (COLS == cols && Same<T, f16>::value) TYPED("f16", cols, how, operands, __VA_ARGS__);

// A warpgroup starts sums [64, COLS] (+)= left [64, 16] @ the transpose of right [COLS, 16].
template <class T, int COLS, bool ADD> INLINE void multiply_shared(float* sums, u64 left, u64 right) {
  if constexpr (ADD) {
    MULTIPLY(64, "+f", "%32, %33, 1, 1, 1, 0, 0", "l"(left), "l"(right))
    MULTIPLY(128, "+f", "%64, %65, 1, 1, 1, 0, 0", "l"(left), "l"(right))
  } else {
    MULTIPLY(64, "=f", "%32, %33, 0, 1, 1, 0, 0", "l"(left), "l"(right))
    MULTIPLY(128, "=f", "%64, %65, 0, 1, 1, 0, 0", "l"(left), "l"(right))
  }
}

// It starts sums [64, COLS] += left [64, 16] @ right [16, COLS], where `left` is four pairs that lie as sums do.
// Use those only once: the assembler of CUDA 13.0 can overwrite pairs that a loop's next round still needs.
template <class T, int COLS> INLINE void multiply_registers(float* sums, const u32* left, u64 right) {
  MULTIPLY(64, "+f", "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))
  MULTIPLY(128, "+f", "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))
}
#undef MULTIPLY
#undef TYPED
#undef NAMES_128
#undef NAMES_64
#undef SUMS_128
#undef SUMS_64
#undef SIXTEEN
#undef FOUR
#undef TEN
#endif
