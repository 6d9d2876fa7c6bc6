// Sums pairs of values over a row that a cluster shares, without stalling on a cluster barrier.
//
// That barrier waits for the block's earlier stores to reach memory. Here each warp sends its sums
// straight to every block, which counts the arriving bytes on an mbarrier. Compilers without
// st.async use the barrier, and add in the same order.

#include "row_reduce.cuh"

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201

template <int BLOCKS> class ClusterSum {
  static constexpr int WARPS = THREADS / WARP, PARTS = WARPS * BLOCKS;
  static constexpr int LANES = (PARTS & -PARTS) < WARP ? (PARTS & -PARTS) : WARP;
  // Calls alternate between two inboxes. No block can be two calls ahead of another.
  struct Inbox {
    u64 barrier;
    Floats<2> parts[PARTS];
  };
  Inbox* inboxes;
  u32 calls = 0;

  INLINE static u32 address(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }
  INLINE static u32 in_block(u32 local, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(local) : "r"(rank));
    return local;
  }

 public:
  INLINE ClusterSum() {
    __shared__ Inbox storage[2];
    inboxes = storage;
    if (threadIdx.x == 0) {
      UNROLL for (Inbox& inbox : storage) {
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address(&inbox.barrier)) : "memory");
      }
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    cluster_sync();
  }

  INLINE ~ClusterSum() {
    __syncwarp();
    cluster_sync();  // No block leaves while its sums are under way.
  }

  INLINE Floats<2> sum(Floats<2> values) {
    Inbox& inbox = inboxes[calls & 1];
    const u32 barrier = address(&inbox.barrier), parity = calls++ >> 1 & 1;
    const int lane = threadIdx.x % WARP;
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "n"(8 * PARTS) : "memory");
    }
    values = lane_reduce<WARP>(values, Sum());
    if (lane < BLOCKS) {
      const u32 part = address(&inbox.parts[cluster_rank() * WARPS + threadIdx.x / WARP]);
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
                   ::"r"(in_block(part, lane)), "f"(values[0]), "f"(values[1]), "r"(in_block(barrier, lane))
                   : "memory");
    }
    for (u32 done = 0; !done;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
    }
    values = inbox.parts[lane % LANES];
    UNROLL for (int i = LANES; i < PARTS; i += LANES) values = Sum()(values, inbox.parts[i + lane % LANES]);
    return lane_reduce<LANES>(values, Sum());
  }

  INLINE float sum(float value) { return sum(Floats<2>{{value, 0.0f}})[0]; }
};

#else
template <int BLOCKS> using ClusterSum = RowReducer<ROW_THREADS, BLOCKS>;
#endif

template <int BLOCKS> struct RowSum : ClusterSum<BLOCKS> {};
template <> struct RowSum<1> : RowReducer<ROW_THREADS> {};
