// What every kernel starts with: element types, vector accesses and fast arithmetic.
//
// No CUDA header is included, so a kernel compiles wherever NVRTC does. Each use of PTX has a
// portable branch, which serves older GPUs and the tests' emulator.

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;
using u8 = unsigned char;
using i32 = int;
using i16 = short;
using i8 = signed char;
using f32 = float;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// KERNEL name(parameters) { ... }, or KERNEL_FOR(n) to leave registers for n blocks on each SM.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define KERNEL_FOR(blocks_per_sm) extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_sm)
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;

template <class A, class B> struct Same { static constexpr bool value = false; };
template <class A> struct Same<A, A> { static constexpr bool value = true; };

template <class T> INLINE constexpr T ceil_div(T count, T size) { return (count + size - 1) / size; }
template <class T> INLINE constexpr T smaller(T a, T b) { return a < b ? a : b; }
template <class T> INLINE constexpr T larger(T a, T b) { return a < b ? b : a; }

INLINE float infinity() { return __uint_as_float(0x7f800000u); }
INLINE float quiet_nan() { return __uint_as_float(0x7fffffffu); }
INLINE bool is_finite(float x) { return fabsf(x) < infinity(); }

#include "signature.cuh"
#include "convert.cuh"
#include "vector.cuh"
#include "fast_math.cuh"
