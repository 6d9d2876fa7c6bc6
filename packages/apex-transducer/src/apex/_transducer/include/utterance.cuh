// Where the cells (t, u) of one utterance lie among the rows of a padded or packed batch.
//
// Lengths and offsets are checked here, on the GPU, since reading them would stall the host. An
// utterance that fails has no cells, and kernels write NaN in its place.

struct Utterance {
  bool valid, packed;
  int frames, steps;  // The cells have t < frames and u < steps.
  int pitch;
  i64 first;
  // The packed rows that fall to this utterance and hold no cell. Those of all utterances, with
  // their cells, cover every row whatever the offsets are.
  i64 spare, end;

  // `ends` is null for a padded batch.
  INLINE Utterance(int b, i64 its_frames, i64 its_steps, const i64* ends, i64 rows, int batch,
                   int max_frames, int max_steps) {
    packed = ends != nullptr;
    valid = u64(its_frames) <= u64(max_frames) && u64(its_steps) <= u64(max_steps);
    first = i64(b) * max_frames * max_steps, spare = end = 0;
    if (packed) {
      first = b ? ends[b - 1] : 0, end = ends[b];
      valid = valid && first >= 0 && first <= end && end <= rows && end - first == its_frames * its_steps;
      spare = valid ? end : larger(first, 0LL);
      end = b == batch - 1 ? rows : smaller(end, rows);
    }
    frames = valid ? int(its_frames) : 0, steps = valid ? int(its_steps) : 0;
    pitch = packed ? steps : max_steps;
  }

  INLINE i64 row(int t, int u) const { return first + i64(t) * pitch + u; }
  INLINE float filler(float padding) const { return valid ? padding : quiet_nan(); }
};

template <int N> INLINE Floats<N> repeated(float value) {
  Floats<N> values;
  UNROLL for (int i = 0; i < N; ++i) values[i] = value;
  return values;
}
