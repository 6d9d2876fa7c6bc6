// A model of the instructions in the attention family's instructions.cuh, after hopper.h.
//
// Here too a product runs only when it is waited for, and reads its registers then.

namespace emulator {

struct Started { void (*run)(const Started&); float* sums; const unsigned* pairs; unsigned long long left, right; bool add; int batch; };
static thread_local struct { Started ring[64]; unsigned first, end; int batch; } started[256];

inline void start(Started product) {
  auto& own = started[threadIdx.x];
  product.batch = own.batch, own.ring[own.end++ % 64] = product;
}

template <class T, int COLS> void run_shared(const Started& product) {
  run_product<T, false, false, COLS>(product.sums, product.left, product.right, product.add);
}

template <class T, int COLS> void run_registers(const Started& product) {
  const unsigned* const* quad = reinterpret_cast<const unsigned* const*>(exchange(product.pairs)) + threadIdx.x % 32 / 4 * 4;
  for (int k = 0; k < 16; ++k) {
    const T* pairs = reinterpret_cast<const T*>(quad[k % 8 / 2]) + k / 8 * 4 + k % 2;
    const float upper = to_float(pairs[0]), lower = to_float(pairs[2]);
    for (int i = 0; i < COLS / 4; ++i) {
      const float value = element<T>(product.right, true, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
      product.sums[i / 2 * 4 + i % 2] += upper * value, product.sums[i / 2 * 4 + i % 2 + 2] += lower * value;
    }
  }
}

// A map of heads has their count in `lines`, their width in `length`, and their stride in `box_lines`.
template <class Move> void move_rows(unsigned box, const TensorMap& map, long row, long end, long head, long channel, Move move) {
  if (box % 1024 || row < 0 || head < 0 || head >= map.lines) fault = "a box lies outside its heads";
  for (long i = 0; i < 64 * 64 && !fault; ++i) {
    const unsigned short* global = map.at + (row + i / 64) * map.stride + head * map.box_lines + channel + i % 64;
    const bool inside = row + i / 64 < end && channel + i % 64 < map.length;
    move(*in_block<unsigned short>(rank, swizzled(box + 2 * i)), inside ? const_cast<unsigned short*>(global) : nullptr);
  }
}

}  // namespace emulator

inline void load_rows(unsigned target, const TensorMap& map, int row, int end, int head, int channel, unsigned signal) {
  emulator::move_rows(target, map, row, end, head, channel, [](auto& shared, auto* global) { shared = global ? *global : 0; });
  emulator::update(emulator::rank, signal, 0, -64 * 128);
}
inline void store_rows(unsigned source, const TensorMap& map, int row, int end, int head, int channel) {
  emulator::move_rows(source, map, row, end, head, channel, [](auto& shared, auto* global) { if (global) *global = shared; });
}
inline void finish_stores() {}

template <class T, int COLS, bool ADD> void multiply_shared(float* sums, unsigned long long left, unsigned long long right) {
  emulator::start({emulator::run_shared<T, COLS>, sums, nullptr, left, right, ADD});
}
template <class T, int COLS> void multiply_registers(float* sums, const unsigned* left, unsigned long long right) {
  emulator::start({emulator::run_registers<T, COLS>, sums, left, 0, right, true});
}
inline void commit_products() { ++emulator::started[threadIdx.x].batch; }
template <int PENDING> void wait_products() {
  auto& own = emulator::started[threadIdx.x];
  for (; own.first != own.end && own.ring[own.first % 64].batch < own.batch - PENDING; ++own.first) {
    own.ring[own.first % 64].run(own.ring[own.first % 64]);
  }
  __syncwarp();
}
template <class Values> void pin(Values&) {}
