// The matrices that the kernels round. The codes are those of plans.py.
//
// `fetch` starts the loads of eight neighbouring elements, and `values` waits for them. Numbers of type
// N and four-bit codes are first rounded to T, as they would be for an ordinary product.

#include "fp8.cuh"

enum { NUMBERS, CODES, E4M3 };

#include "../include/four_bit.cuh"

// The fields of a four-bit weight, of which the other kinds have the first alone.
#define SOURCE_ARRAYS \
  const u8 *data, const float *table, const S *stored_scales, const float *nested_table, const float *nested_scales, const float *offset
#define SOURCE_NUMBERS int shift, int nested_shift
#define SOURCE_ARGUMENTS data, table, {stored_scales, nested_table, nested_scales, offset, shift, nested_shift}

template <int KIND> struct Source;

template <> struct Source<NUMBERS> {
  using Fetched = Packed<N, 8>;
  const N* data;

  INLINE Source(const u8* data, const float*, const Scales&) : data(reinterpret_cast<const N*>(data)) {}
  INLINE Fetched fetch(i64 at) const { return load_packed<8>(data + at); }
  INLINE Packed<T, 8> values(const Packed<T, 8>& fetched) const { return fetched; }
  template <class Other> INLINE Packed<T, 8> values(const Other& fetched) const { return pack<T>(unpack(fetched)); }
};

template <> struct Source<CODES> {
  struct Fetched { u32 word; float scale; };
  const u8* data;
  const Scales scales;
  const float* meanings;

  // All threads of the block must make one.
  INLINE Source(const u8* data, const float* table, const Scales& scales) : data(data), scales(scales) {
    __shared__ float copy[16];
    if (threadIdx.x < 16) copy[threadIdx.x] = table[threadIdx.x];
    __syncthreads();
    meanings = copy;
  }
  INLINE Fetched fetch(i64 at) const { return {*reinterpret_cast<const u32*>(data + (at >> 1)), scales.of(at)}; }
  INLINE Packed<T, 8> values(const Fetched& fetched) const {
    Floats<8> results;
    UNROLL for (int i = 0; i < 8; ++i) results[i] = decode(meanings, fetched.word >> 4 * (i ^ 1), fetched.scale);
    return pack<T>(results);
  }
};

template <> struct Source<E4M3> {
  struct Fetched {
    u64 bytes;
    INLINE float operator[](int i) const { return from_e4m3(u32(bytes >> i / 4 * 32), i % 4); }
  };
  const u8* data;

  INLINE Source(const u8* data, const float*, const Scales&) : data(data) {}
  INLINE Fetched fetch(i64 at) const { return {*reinterpret_cast<const u64*>(data + at)}; }
  INLINE Fetched values(const Fetched& fetched) const { return fetched; }
};
