// Reduces values over the threads that share a row: by warp, then block, then cluster.
//
// Mapping   ROW_THREADS consecutive threads of a block share a row: a power of two below 32, or
//           any multiple of 32. With CLUSTER > 1 (sm_90), that many blocks each hold a part of it.
// Numerics  The order is fixed, and every thread of the row gets the same bits.
// Requires  All threads of the block, and of the cluster, make the same calls, on one reducer.

#if __CUDA_ARCH__ >= 900
INLINE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

INLINE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same shared variable, in the cluster's block `rank`.
template <class T> INLINE T* cluster_peer(T* shared, int rank) {
  T* peer;
  asm("mapa.u64 %0, %1, %2;" : "=l"(peer) : "l"(shared), "r"(rank));
  return peer;
}
#elif defined(__CUDA_ARCH__)
int cluster_rank();
void cluster_sync();
template <class T> T* cluster_peer(T* shared, int rank);
#endif

struct Sum {
  template <int N> INLINE Floats<N> operator()(Floats<N> a, const Floats<N>& b) const {
    UNROLL for (int i = 0; i < N; ++i) a[i] += b[i];
    return a;
  }
};

// Ignores NaNs, as fmaxf does.
struct Max {
  template <int N> INLINE Floats<N> operator()(Floats<N> a, const Floats<N>& b) const {
    UNROLL for (int i = 0; i < N; ++i) a[i] = fmaxf(a[i], b[i]);
    return a;
  }
};

// Reduces over each aligned group of LANES lanes. `merge` must be commutative.
template <int LANES, int N, class Merge> INLINE Floats<N> lane_reduce(Floats<N> values, Merge merge) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
    Floats<N> other;
    UNROLL for (int i = 0; i < N; ++i) other[i] = __shfl_xor_sync(ALL_LANES, values[i], distance);
    values = merge(values, other);
  }
  return values;
}

template <int ROW_THREADS, int CLUSTER = 1> class RowReducer {
  static_assert(THREADS % ROW_THREADS == 0 && (ROW_THREADS % WARP == 0 || WARP % ROW_THREADS == 0), "");
  static_assert(CLUSTER == 1 || ROW_THREADS >= WARP, "");
  static constexpr int WARPS = (ROW_THREADS + WARP - 1) / WARP;
  static constexpr int PARTS = WARPS * CLUSTER;
  // The largest power of two, up to a warp, that divides PARTS: so many lanes share the parts.
  static constexpr int LANES = (PARTS & -PARTS) < WARP ? (PARTS & -PARTS) : WARP;

  // Calls alternate between two buffers, so that each needs only one barrier.
  int phase = 0;

 public:
  INLINE RowReducer() {
    if constexpr (CLUSTER > 1) cluster_sync();  // A peer must be running before it is written to.
  }

  template <int N, class Merge> INLINE Floats<N> reduce(Floats<N> values, Merge merge) {
    values = lane_reduce<(ROW_THREADS < WARP ? ROW_THREADS : WARP)>(values, merge);
    if constexpr (PARTS > 1) {
      __shared__ Floats<N> buffers[2][THREADS / ROW_THREADS][PARTS];
      Floats<N>* parts = buffers[phase][threadIdx.x / ROW_THREADS];
      const int lane = threadIdx.x % WARP, warp = threadIdx.x % ROW_THREADS / WARP;
      phase ^= 1;
      if constexpr (CLUSTER > 1) {
        if (lane < CLUSTER) *cluster_peer(parts + cluster_rank() * WARPS + warp, lane) = values;
        cluster_sync();
      } else {
        if (lane == 0) parts[warp] = values;
        __syncthreads();
      }
      values = parts[lane % LANES];
      UNROLL for (int i = LANES; i < PARTS; i += LANES) values = merge(values, parts[i + lane % LANES]);
      values = lane_reduce<LANES>(values, merge);
    }
    return values;
  }

  template <int N> INLINE Floats<N> sum(const Floats<N>& values) { return reduce(values, Sum()); }
  INLINE float sum(float value) { return reduce(Floats<1>{{value}}, Sum())[0]; }
  INLINE float max(float value) { return reduce(Floats<1>{{value}}, Max())[0]; }
};
