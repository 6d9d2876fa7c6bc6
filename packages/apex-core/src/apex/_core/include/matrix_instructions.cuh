// The matrix instructions of Ampere and newer, which a warp runs together.
//
// They have no portable form, so the tests' emulator has a model of each.

#ifdef __CUDA_ARCH__
// Loads four matrices, or their transposes. Each lane gives the address of one row.
template <bool TRANSPOSE> INLINE void load_matrices(u32 (&pairs)[4], const void* row) {
#define LOAD(how)                                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"  \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])           \
               : "r"(u32(__cvta_generic_to_shared(row))) : "memory")
  if constexpr (TRANSPOSE) {
    LOAD(".trans");
  } else {
    LOAD("");
  }
#undef LOAD
}

// sums [16, 8] += left [16, 16] @ right [16, 8]
template <class U> INLINE void multiply_matrices(float* sums, const u32* left, const u32* right) {
#define MULTIPLY(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"          \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (Same<U, bf16>::value) {
    MULTIPLY("bf16");
  } else {
    MULTIPLY("f16");
  }
#undef MULTIPLY
}
#endif
