// How a kernel refuses an index or a length, which the host could not read without a wait.
//
// The first thread to refuse prints the value and fails an assertion, as PyTorch's own losses do.
// No later kernel runs, so no weight changes. Other threads go on for a moment, and must therefore
// stay inside their tensors. `ranges.py` raises the same words on the CPU.

#define REFUSAL "%s must be from %lld to %lld, got %lld"

#ifdef __CUDA_ARCH__
extern "C" __device__ int vprintf(const char* format, void* arguments);

// printf would keep its arguments on a stack, which every thread of the kernel would then have.
__device__ struct { const char* name; i64 low, high, value; } refused;
__device__ u32 is_refused;

INLINE void refuse(const char* name, i64 value, i64 low, i64 high) {
  if (atomicExch(&is_refused, 1u)) return;
  refused = {name, low, high, value};
  __threadfence();
  vprintf("apex: " REFUSAL "\n", &refused);
  assert(!"an index or a length is out of range: see the line `apex: ...` on standard output");
  __trap();
}
#else
INLINE void refuse(const char* name, i64 value, i64 low, i64 high) { emulator::refuse(REFUSAL, name, low, high, value); }
#endif

INLINE bool in_range(const char* name, i64 value, i64 low, i64 high) {
  const bool inside = low <= value && value <= high;
  if (!inside) refuse(name, value, low, high);
  return inside;
}
