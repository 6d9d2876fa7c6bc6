// One step of dynamic loss scaling with hysteresis.
//
// Traffic   Four scalars.
// Mapping   One thread.
// Numerics  Products are formed in fp64 and rounded to fp32.
// Requires  Nothing more.

KERNEL update_scale(float* scale, int* growth_tracker, int* hysteresis_tracker,
                    const float* found_inf, double growth, double backoff, int interval,
                    int hysteresis) {
  if (*found_inf > 0.0f) {
    *growth_tracker = 0;
    if (--*hysteresis_tracker <= 0) *scale = float(*scale * backoff);
    return;
  }
  *hysteresis_tracker = hysteresis;
  if (++*growth_tracker == interval) {
    *growth_tracker = 0;
    const float grown = float(*scale * growth);
    if (is_finite(grown)) *scale = grown;
  }
}
