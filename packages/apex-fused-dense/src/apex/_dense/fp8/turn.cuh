// Rounds a tile to FP8 and transposes it, for a product that sums over its rows.
//
// Such a product cannot apply a scale for each row. So a row is divided by its `own` scale, which the
// other factor then makes up for, or else by the `shared` one, if that is COMMON. A COARSE row is also
// multiplied by the scale that the `other` factor has left out. `scales` gets what remains to be applied
// to each column.
//
// Traffic   One read of the source, and one write of a byte for each element.
// Mapping   A thread turns 16 rows of 8 columns in its registers. ACROSS lanes of a warp lie side by
//           side, as do the block's warps.
// Requires  `stride` and `cols` multiples of 8. `height` is `rows` rounded up to 16, and gets zeros.

#include "sources.cuh"

constexpr int DOWN = WARP / ACROSS;
constexpr float HEADROOM = COARSE ? 128.0f : 1.0f;  // e5m2 reaches so much higher.

INLINE void turn_tile(const Source<SOURCE>& source, u32 block, const float* own, const float* other, float shared, u8* bytes,
                      float* scales, i64 stride, int rows, int height, int cols, u32 strips) {
  const int top = (block / strips * DOWN + threadIdx.x % WARP / ACROSS) * 16;
  const int col = ((block % strips * (THREADS / WARP) + threadIdx.x / WARP) * ACROSS + threadIdx.x % ACROSS) * 8;
  if (top >= rows || col >= cols) return;
  Source<SOURCE>::Fetched fetched[16];
  UNROLL for (int r = 0; r < 16; ++r) fetched[r] = source.fetch(smaller(top + r, rows - 1) * stride + col);
  Packed<float, 4> words[8];
  UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
    Floats<8> scaled[4];
    UNROLL for (int r = 0; r < 4; ++r) {
      const int row = smaller(top + 4 * quarter + r, rows - 1);
      float by = COMMON ? inverse_of(shared) : SOURCE == E4M3 ? 1.0f : inverse_of(own[row]);
      if constexpr (COARSE) by = (SOURCE == E4M3 ? own[row] : 1.0f) * other[row] * by * HEADROOM;
      if (top + 4 * quarter + r >= rows) by = 0.0f;
      const auto values = source.values(fetched[4 * quarter + r]);
      UNROLL for (int i = 0; i < 8; ++i) scaled[r][i] = values[i] * by;
    }
    UNROLL for (int i = 0; i < 8; ++i) {
      words[i].word[quarter] = fp8_word<COARSE>(scaled[0][i], scaled[1][i], scaled[2][i], scaled[3][i]);
    }
  }
  UNROLL for (int i = 0; i < 8; ++i) {
    store_packed(reinterpret_cast<float*>(bytes + i64(col + i) * height + top), words[i]);
    if (top == 0) scales[col + i] = shared * (1.0f / HEADROOM);
  }
}
