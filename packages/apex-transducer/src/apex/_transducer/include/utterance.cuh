// Where the cells (t, u) of one utterance lie among the rows of a padded or packed batch.
//
// An utterance whose lengths or offsets do not fit has no cells. One kernel of each call refuses it,
// since the check would cost the others registers.

#include "refuse.cuh"

struct Utterance {
  bool packed;
  int frames, steps;  // The cells have t < frames and u < steps.
  int pitch;
  i64 first;
  // The packed rows after the last utterance's cells, if this is the last.
  i64 spare, end;

  // `ends` is null for a padded batch.
  INLINE Utterance(int b, i64 its_frames, i64 its_steps, const i64* ends, i64 rows, int batch,
                   int max_frames, int max_steps) {
    packed = ends != nullptr;
    bool valid = u64(its_frames) <= u64(max_frames) && u64(its_steps) <= u64(max_steps);
    first = i64(b) * max_frames * max_steps, spare = end = 0;
    if (packed) {
      first = b ? ends[b - 1] : 0, spare = end = ends[b];
      valid = valid && first >= 0 && first <= end && end <= rows && end - first == its_frames * its_steps;
      if (valid && b == batch - 1) end = rows;
    }
    frames = valid ? int(its_frames) : 0, steps = valid ? int(its_steps) : 0;
    pitch = packed ? steps : max_steps;
  }

  INLINE i64 row(int t, int u) const { return first + i64(t) * pitch + u; }
};

// The joint is given the steps. The loss is given the labels, which are one fewer, and needs a frame.
template <bool LOSS>
INLINE bool check_utterance(int b, const i64* f_len, const i64* lengths, const i64* ends, i64 rows, int max_frames, int max_steps) {
  if (!in_range("f_len", f_len[b], LOSS, max_frames)) return false;
  if (!in_range(LOSS ? "y_len" : "g_len", lengths[b], 0, max_steps - LOSS)) return false;
  if (!ends) return true;
  const i64 first = b ? ends[b - 1] : 0, cells = f_len[b] * (lengths[b] + LOSS);
  return u64(first) <= u64(rows) && in_range("batch_offset", ends[b], 0, rows) &&
         in_range("each step of batch_offset, less its utterance's cells,", ends[b] - first - cells, 0, 0);
}

template <int N> INLINE Floats<N> repeated(float value) {
  Floats<N> values;
  UNROLL for (int i = 0; i < N; ++i) values[i] = value;
  return values;
}
