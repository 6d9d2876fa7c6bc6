// Hopper's asynchronous instructions. Shared memory is addressed by 32-bit numbers here.
//
// They have no portable form, so the tests' emulator has a model of each.

#ifdef __CUDA_ARCH__
INLINE u32 shared_address(const void* at) { return u32(__cvta_generic_to_shared(at)); }

template <int COUNT> INLINE void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A barrier for this many of the block's threads.
INLINE void sync_threads(int count, int barrier = 1) { asm volatile("bar.sync %1, %0;" ::"r"(count), "r"(barrier) : "memory"); }

// A signal is an mbarrier. Its phase ends when `count` threads and all expected bytes have arrived.
INLINE void create_signal(u32 signal, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(signal), "r"(count) : "memory");
}

INLINE void arrive(u32 signal) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(signal) : "memory"); }

INLINE void arrive_and_expect(u32 signal, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(signal), "r"(bytes) : "memory");
}

// Waits for the end of the phase of this parity. On a new signal, parity 1 counts as ended.
INLINE void wait_signal(u32 signal, u32 parity) {
  asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
               ::"r"(signal), "r"(parity) : "memory");
}

// Stores four 8 x 8 matrices of a warp, or their transposes. Each lane gives the address of one row, and a
// pair of each matrix.
#define STORE(how)                                                                         \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};" \
               ::"r"(row), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory")
template <bool TRANSPOSED = false> INLINE void store_matrices(u32 row, const u32 (&pairs)[4]) {
  if constexpr (TRANSPOSED) {
    STORE(".trans");
  } else {
    STORE("");
  }
}
#undef STORE

// Must lie between an ordinary store to shared memory and a product that reads it.
INLINE void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
#endif

// Describes a factor whose lines of 128 bytes are swizzled as a tensor map leaves them, and lie in
// boxes of `box_lines`. Adding n moves it by 16 n bytes.
INLINE u64 describe_factor(u32 address, u64 box_lines = 64) {
  constexpr u64 EIGHT_LINES = 8 * 128, SWIZZLE_128 = 1;
  return (address & 0x3ffff) / 16 | box_lines * 128 / 16 << 16 | EIGHT_LINES / 16 << 32 | SWIZZLE_128 << 62;
}

// The stage that a warpgroup uses next, and the parity of that use.
template <int STAGES> struct Turn {
  u32 stage = 0, parity = 0;
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};
