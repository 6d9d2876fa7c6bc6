// Adam, a rounded copy of the new weights, and their running average.
//
// Traffic   Reads g, updates p, m, v and the average, and writes the copy: 36 bytes with a 16-bit T.
// Mapping   Block b takes tile blocks[b].tile of the tensor blocks[b].tensor.
// Numerics  fp32 throughout, rounded once at the store.
// Requires  Contiguous tensors, at any alignment.

struct Tensors { float *p, *m, *v, *average; T* copy; i64 size; };
struct Block { int tensor, tile; };

KERNEL adam_swa(
    const Tensors* __restrict__ tensors, const i64* __restrict__ grads, const Block* __restrict__ blocks,
    const float* scale_at, float scale, float rate1, float rate2, float eps, float coupled_decay,
    float shrink, float step_size, float debias2, float keep, float take) {
  const Block block = blocks[blockIdx.x];
  const Tensors t = tensors[block.tensor];
  const T* grad = reinterpret_cast<const T*>(grads[block.tensor]);
  if (scale_at) scale = *scale_at;

  const auto update = [&](float g, float& p, float& m, float& v, float& average) {
    g = g * scale + coupled_decay * p;
    m += rate1 * (g - m);
    v += rate2 * (g * g - v);
    p = p * shrink - step_size * m / (sqrtf(v * debias2) + eps);
    average = keep == 0.0f ? p : average + take * (p - average);
  };

  const i64 start = (i64(block.tile) * THREADS + threadIdx.x) * VEC;
  const u64 wide = u64(t.p) | u64(t.m) | u64(t.v) | u64(t.average), narrow = u64(grad) | u64(t.copy);
  if (start + VEC <= t.size && wide % (VEC * 4) == 0 && narrow % (VEC * sizeof(T)) == 0) {
    const Floats<VEC> g = load<VEC>(grad + start);
    Floats<VEC> p = load<VEC>(t.p + start), m = load<VEC>(t.m + start), v = load<VEC>(t.v + start);
    Floats<VEC> average = load<VEC>(t.average + start);
    UNROLL for (int i = 0; i < VEC; ++i) update(g[i], p[i], m[i], v[i], average[i]);
    store(t.p + start, p), store(t.m + start, m), store(t.v + start, v);
    store(t.average + start, average), store(t.copy + start, p);
    return;
  }
  for (i64 i = start; i < smaller(start + VEC, t.size); ++i) {
    update(to_float(grad[i]), t.p[i], t.m[i], t.v[i], t.average[i]);
    t.copy[i] = from_float<T>(t.p[i]);
  }
}
