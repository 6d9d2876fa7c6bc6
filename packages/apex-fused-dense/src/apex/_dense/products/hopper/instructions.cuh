// Hopper's asynchronous instructions. Shared memory is addressed by 32-bit numbers here.
//
// They have no portable form, so the tests' emulator has a model of each.

#ifdef __CUDA_ARCH__
INLINE u32 shared_address(const void* at) { return u32(__cvta_generic_to_shared(at)); }

template <int COUNT> INLINE void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A barrier for this many of the block's threads.
INLINE void sync_threads(int count) { asm volatile("bar.sync 1, %0;" ::"r"(count) : "memory"); }

// A signal is an mbarrier. Its phase ends when `count` threads and all expected bytes have arrived.
INLINE void create_signal(u32 signal, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(signal), "r"(count) : "memory");
}

INLINE void arrive(u32 signal) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(signal) : "memory"); }

INLINE void arrive_and_expect(u32 signal, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(signal), "r"(bytes) : "memory");
}

// Arrives at the same signal in the cluster's block `rank`.
INLINE void arrive_at(u32 signal, int rank) {
  asm volatile("{ .reg .b32 peer; mapa.shared::cluster.u32 peer, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [peer]; }"
               ::"r"(signal), "r"(rank) : "memory");
}

// Waits for the end of the phase of this parity. On a new signal, parity 1 counts as ended.
INLINE void wait_signal(u32 signal, u32 parity) {
  asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
               ::"r"(signal), "r"(parity) : "memory");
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

// Stores four 8 x 8 matrices of a warp. Each lane gives the address of one row, and a pair of each matrix.
INLINE void store_matrices(u32 row, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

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
#undef SIXTEEN
#undef FOUR
#undef TEN
#endif

// Describes a factor whose lines of 128 bytes are swizzled as a tensor map leaves them, and lie in
// boxes of 64. Adding n moves it by 16 n bytes.
INLINE u64 describe_factor(u32 address) {
  constexpr u64 BOX_BYTES = 64 * 128, EIGHT_LINES = 8 * 128, SWIZZLE_128 = 1;
  return (address & 0x3ffff) / 16 | BOX_BYTES / 16 << 16 | EIGHT_LINES / 16 << 32 | SWIZZLE_128 << 62;
}
