// A model of the instructions in core's hopper.cuh and the dense family's instructions.cuh, for emulator.h.
//
// A product runs only when it is waited for, so a stage that is released too early shows as a
// wrong result. Copies run at once.

namespace emulator {

struct Signal { int bytes; short pending; unsigned short count : 15, phase : 1; };
struct Product { void (*run)(float*, unsigned long long, unsigned long long, bool); float* sums; unsigned long long left, right; bool add; };

static pthread_mutex_t signal_lock = PTHREAD_MUTEX_INITIALIZER;
static thread_local Barrier of_some[16];
static thread_local struct { Product waiting[8]; int count; } products[512];

template <class T> T* in_block(int rank, unsigned address) { return reinterpret_cast<T*>(shared_of_rank[rank] + address); }
inline unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

inline void update(int rank, unsigned address, int arrivals, int bytes) {
  pthread_mutex_lock(&signal_lock);
  Signal& signal = *in_block<Signal>(rank, address);
  signal.bytes += bytes, signal.pending -= arrivals;
  if (signal.pending < 0) fault = "too many arrivals at a signal";
  if (signal.pending == 0 && signal.bytes == 0) signal.pending = signal.count, signal.phase ^= 1;
  pthread_mutex_unlock(&signal_lock);
  progressed = true;
}

inline void copy(int rank, unsigned target, const TensorMap& map, long x, long y, unsigned signal) {
  if (target % 1024) fault = "a swizzled box is misaligned";
  for (long i = 0; i < 64 * map.box_lines; ++i) {
    const bool inside = 0 <= y + i / 64 && y + i / 64 < map.lines && 0 <= x + i % 64 && x + i % 64 < map.length;
    *in_block<unsigned short>(rank, swizzled(target + 2 * i)) = inside ? map.at[(y + i / 64) * map.stride + x + i % 64] : 0;
  }
  update(rank, signal, 0, -128 * map.box_lines);
}

// The element of a factor at `across` of its rows or columns, and at `k` of the inner dimension.
template <class T> float element(unsigned long long factor, bool across_is_contiguous, int across, int k) {
  const unsigned start = (factor & 0x3fff) * 16, leading = (factor >> 16 & 0x3fff) * 16, stride = (factor >> 32 & 0x3fff) * 16;
  const unsigned offset = across_is_contiguous ? across / 64 * leading + k / 8 * stride + k % 8 * 128 + across % 64 * 2
                                               : across / 8 * stride + across % 8 * 128 + k * 2;
  return to_float(*reinterpret_cast<const T*>(dynamic_shared_bytes + swizzled(start + offset)));
}

template <class T, bool BY_ROWS, bool BY_COLUMNS = false, int COLS = 128>
void run_product(float* sums, unsigned long long left, unsigned long long right, bool add) {
  const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, col = threadIdx.x % 4 * 2;
  for (int i = 0; i < COLS / 2 && !add; ++i) sums[i] = 0;
  for (int k = 0; k < 16; ++k) {
    const float upper = element<T>(left, BY_COLUMNS, row, k), lower = element<T>(left, BY_COLUMNS, row + 8, k);
    for (int i = 0; i < COLS / 4; ++i) {
      const float value = element<T>(right, BY_ROWS, i / 2 * 8 + col + i % 2, k);
      sums[i / 2 * 4 + i % 2] += upper * value, sums[i / 2 * 4 + i % 2 + 2] += lower * value;
    }
  }
}

}  // namespace emulator

inline unsigned shared_address(const void* at) { return static_cast<const unsigned char*>(at) - dynamic_shared_bytes; }
template <int> void keep_registers() {}
template <int> void claim_registers() {}

inline void sync_threads(int count, int barrier = 1) { emulator::of_some[barrier].members = count, emulator::wait(emulator::of_some[barrier]); }
inline unsigned pick_bytes(unsigned low, unsigned high, unsigned choices) {
  if (choices & 0x8888) emulator::fault = "a choice of bytes asks for a sign";
  return __byte_perm(low, high, choices);
}

inline void create_signal(unsigned at, int count) {
  *emulator::in_block<emulator::Signal>(emulator::rank, at) = {0, short(count), (unsigned short)count, 0};
}
inline void arrive(unsigned signal) { emulator::update(emulator::rank, signal, 1, 0); }
inline void arrive_and_expect(unsigned signal, int bytes) { emulator::update(emulator::rank, signal, 1, bytes); }
inline void arrive_at(unsigned signal, int rank) { emulator::update(rank, signal, 1, 0); }
inline void wait_signal(unsigned at, unsigned parity) {
  while (emulator::in_block<volatile emulator::Signal>(emulator::rank, at)->phase == parity) {
    emulator::waits_for_peer = true, emulator::yield();
  }
  emulator::progressed = true;
}

inline void copy_box(unsigned target, const TensorMap& map, int x, int y, unsigned signal) {
  emulator::copy(emulator::rank, target, map, x, y, signal);
}
inline void copy_box_to_both(unsigned target, const TensorMap& map, int x, int y, unsigned signal) {
  for (int rank = 0; rank < 2; ++rank) emulator::copy(rank, target, map, x, y, signal);
}

template <class T, class Vector> void store_streaming(T* target, const Vector& values) { store_packed(target, values); }

template <bool TRANSPOSED = false> void store_matrices(unsigned row, const unsigned (&pairs)[4]) {
  const unsigned long long* rows = emulator::exchange<unsigned long long>(row);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 8; ++i) {
    const int down = lane / 4, across = lane % 4 * 2 + i % 2;
    const unsigned at = rows[i / 2 * 8 + (TRANSPOSED ? across : down)] + 2 * (TRANSPOSED ? down : across);
    *emulator::in_block<unsigned short>(emulator::rank, at) = pairs[i / 2] >> i % 2 * 16;
  }
}

inline void publish_to_products() {}
inline void begin_products() {}
template <class T, bool BY_ROWS> void multiply(float* sums, unsigned long long left, unsigned long long right, bool add) {
  auto& own = emulator::products[threadIdx.x];
  own.waiting[own.count++] = {emulator::run_product<T, BY_ROWS>, sums, left, right, add};
}
template <class T, bool BY_ROWS, int HEIGHT> void multiply_turned(float* sums, unsigned long long right, unsigned long long left) {
  auto& own = emulator::products[threadIdx.x];
  own.waiting[own.count++] = {emulator::run_product<T, false, BY_ROWS, HEIGHT>, sums, right, left, true};
}
inline void finish_products(float*) {
  auto& own = emulator::products[threadIdx.x];
  for (auto* product = own.waiting; own.count > 0; ++product, --own.count) product->run(product->sums, product->left, product->right, product->add);
  __syncwarp();
}
