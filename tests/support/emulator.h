// CUDA's execution model on the CPU, so that g++ can compile a kernel and tests can run it.
//
// Each CUDA thread is a fiber. A warp runs as far ahead as barriers allow, so a missing barrier
// shows as a wrong result. The blocks of a cluster are system threads, and shared memory is
// thread-local. Deadlocks, misaligned accesses and dynamic shared memory overruns are reported.
// Shuffles and votes must name all lanes. x86-64 Linux only.

#include <pthread.h>
#include <sched.h>
#include <time.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static thread_local
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__

struct TensorMap { const unsigned short* at; long lines, length, stride, box_lines, unused[11]; };
struct Index { unsigned x, y, z; };
static thread_local Index threadIdx, blockIdx;
static Index blockDim, gridDim;
alignas(1024) static thread_local unsigned char dynamic_shared_bytes[232 * 1024];

namespace emulator {

constexpr int STACK_BYTES = 64 * 1024, MAX_CLUSTER = 8;
struct Barrier { int members, arrived; unsigned round; };
struct Fiber { void* stack; bool done; int exchanges; };

static const char* fault;
static void (*body)();
static int cluster_size, shared_size;
static pthread_barrier_t cluster_barrier;
static unsigned char* shared_of_rank[MAX_CLUSTER];
static thread_local int rank;
static thread_local bool progressed, waits_for_peer;
static thread_local void* scheduler;
static thread_local Fiber fibers[1024];
static thread_local Barrier block_barrier, warp_barriers[32];
static thread_local unsigned long long mailboxes[2][1024];

__attribute__((naked, noipa)) static void switch_stack(void** from, void* to) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static void yield() { switch_stack(&fibers[threadIdx.x].stack, scheduler); }

static void release_if_full(Barrier& barrier) {
  progressed = true;
  if (barrier.arrived >= barrier.members) barrier.arrived = 0, ++barrier.round;
}

__attribute__((noinline)) static void wait(Barrier& barrier) {
  const unsigned round = barrier.round;
  ++barrier.arrived;
  release_if_full(barrier);
  while (barrier.round == round) yield();
}

static void run_fiber() {
  body();
  fibers[threadIdx.x].done = true;
  --block_barrier.members, release_if_full(block_barrier);
  --warp_barriers[threadIdx.x / 32].members, release_if_full(warp_barriers[threadIdx.x / 32]);
  yield();
}

static void run_block(char* stacks) {
  const int threads = blockDim.x, warps = (threads + 31) / 32;
  block_barrier = {threads, 0, 0};
  for (int w = 0; w < warps; ++w) warp_barriers[w] = {w + 1 < warps ? 32 : threads - 32 * w, 0, 0};
  for (int t = 0; t < threads; ++t) {
    void** top = reinterpret_cast<void**>(stacks + (t + 1) * long(STACK_BYTES) - t % 64 * 64);
    top[-2] = reinterpret_cast<void*>(run_fiber);
    fibers[t] = {top - 8, false, 0};
  }
  __builtin_memset(dynamic_shared_bytes, 0xff, shared_size + 1024);  // Reads as NaN.
  for (time_t last = time(nullptr); block_barrier.members > 0;) {
    bool any = waits_for_peer = false;
    for (int i = 0; i < warps; ++i) {
      const int first = 32 * (blockIdx.x % 2 ? warps - 1 - i : i);
      do {
        progressed = false;
        for (int t = first; t < first + 32 && t < threads; ++t) {
          if (!fibers[t].done) threadIdx.x = t, switch_stack(&scheduler, fibers[t].stack);
        }
        any |= progressed;
      } while (progressed);
    }
    if (any) last = time(nullptr);
    else if (waits_for_peer && time(nullptr) < last + 20) sched_yield();
    else { fault = "deadlock: not every thread reaches a barrier or shuffle"; return; }
  }
  for (int i = 0; i < 1024; ++i) {
    if (dynamic_shared_bytes[shared_size + i] != 0xff) fault = "write past dynamic shared memory";
  }
}

static void* run_rank(void* which) {
  rank = int(reinterpret_cast<long>(which));
  shared_of_rank[rank] = dynamic_shared_bytes;
  char* stacks = static_cast<char*>(__builtin_malloc(blockDim.x * long(STACK_BYTES)));
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = rank; blockIdx.x < gridDim.x; blockIdx.x += cluster_size) {
      if (cluster_size > 1) pthread_barrier_wait(&cluster_barrier);
      run_block(stacks);
    }
  }
  __builtin_free(stacks);
  return nullptr;
}

static const char* run_grid(int blocks, int blocks_y, int threads, int shared, int cluster) {
  gridDim = {unsigned(blocks), unsigned(blocks_y), 1}, blockDim = {unsigned(threads), 1, 1};
  fault = nullptr, cluster_size = cluster, shared_size = shared;
  pthread_t peers[MAX_CLUSTER];
  pthread_barrier_init(&cluster_barrier, nullptr, cluster);
  for (long r = 1; r < cluster; ++r) pthread_create(&peers[r], nullptr, run_rank, (void*)r);
  run_rank(nullptr);
  for (int r = 1; r < cluster; ++r) pthread_join(peers[r], nullptr);
  return fault;
}

// Calls a kernel with parameters packed as the driver expects them.
static const char* parameters;
template <class T> T next_parameter(long& offset) {
  offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
  return *reinterpret_cast<const T*>(parameters + offset - sizeof(T));
}
template <class... Parameters> struct Call {
  Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
};
template <class... Parameters> void call(void (*kernel)(Parameters...)) {
  long offset = 0;
  Call<Parameters...>{kernel, next_parameter<Parameters>(offset)...};  // Braces keep the order.
}

// Every lane posts a value; returns the warp's 32.
template <class T> const unsigned long long* exchange(T value) {
  unsigned long long* box = mailboxes[fibers[threadIdx.x].exchanges++ % 2];
  __builtin_memcpy(box + threadIdx.x, &value, sizeof value);
  wait(warp_barriers[threadIdx.x / 32]);
  return box + threadIdx.x / 32 * 32;
}

}  // namespace emulator

extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { emulator::fault = "misaligned access"; }

inline void __syncthreads() { emulator::wait(emulator::block_barrier); }
inline void __syncwarp(unsigned = 0) { emulator::wait(emulator::warp_barriers[threadIdx.x / 32]); }
inline void __threadfence() {}
inline void __trap() { emulator::fault = "trap"; }
inline int __syncthreads_or(int predicate) {
  __shared__ int any;
  __syncthreads(), any = 0, __syncthreads(), any |= predicate, __syncthreads();
  return any != 0;
}

template <class T> T __shfl_sync(unsigned, T value, int lane, int width = 32) {
  const int source = threadIdx.x % 32 / width * width + lane % width;
  __builtin_memcpy(&value, emulator::exchange(value) + source, sizeof value);
  return value;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, int delta) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane + delta < 32 ? lane + delta : lane);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int delta) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= delta ? lane - delta : lane);
}
inline unsigned __ballot_sync(unsigned, int predicate) {
  const unsigned long long* votes = emulator::exchange<unsigned long long>(predicate != 0);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return !__any_sync(mask, !predicate); }

inline int cluster_rank() { return emulator::rank; }
inline void cluster_sync() {
  __syncthreads();
  if (threadIdx.x == 0) pthread_barrier_wait(&emulator::cluster_barrier);
  __syncthreads();
}
template <class T> T* cluster_peer(T* shared, int rank) {
  const long distance = emulator::shared_of_rank[rank] - emulator::shared_of_rank[emulator::rank];
  return reinterpret_cast<T*>(reinterpret_cast<long>(shared) + distance);
}

template <class T> T atomicAdd(T* at, T value) { const T old = *at; *at += value; return old; }
template <class T> T atomicOr(T* at, T value) { const T old = *at; *at |= value; return old; }
template <class T> T atomicExch(T* at, T value) { const T old = *at; *at = value; return old; }
inline unsigned atomicInc(unsigned* at, unsigned last) { return atomicExch(at, *at >= last ? 0 : *at + 1); }
template <class T> T __ldg(const T* at) { return *at; }
template <class T> T __ldcg(const T* at) { return *at; }

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> shift % 32;
}

extern "C" {
float fabsf(float), sqrtf(float), expf(float), exp2f(float), expm1f(float), logf(float), log2f(float);
float log1pf(float), tanhf(float), erff(float), erfcf(float), sinf(float), cosf(float), rintf(float);
float fmaxf(float, float), fminf(float, float), powf(float, float), copysignf(float, float);
float fmaf(float, float, float);
double pow(double, double), sqrt(double);
void sincosf(float, float*, float*);
}
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
