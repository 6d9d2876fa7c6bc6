// The scalars that every multi-tensor kernel takes, as `controls.py` describes them. Each comes
// from device memory if it has an address, and otherwise from the host.

#include "tile.cuh"

#define CONTROL_PARAMETERS                                                                 \
  const float *lr_at, const int *step_at, const float *scale_at, const float *norm_at,     \
      const int *skip_at, int *flag, float lr, int step, float scale, float max_norm,      \
      float clip_eps, u32 seed
#define CONTROL_ARGUMENTS \
  lr_at, step_at, scale_at, norm_at, skip_at, flag, lr, step, scale, max_norm, clip_eps, seed
#define PARAMETERS TILE_PARAMETERS, CONTROL_PARAMETERS

struct Controls {
  float lr, scale, clip;
  int step;
  u32 seed;
  bool skip;

  INLINE Controls(CONTROL_PARAMETERS)
      : lr(lr_at ? *lr_at : lr), scale(scale_at ? *scale_at : scale), clip(1.0f),
        step(step_at ? *step_at : step), seed(seed), skip(skip_at && *skip_at) {
    if (norm_at) {
      // With an epsilon this is PyTorch's clipping, which spreads a NaN; without, LAMB's.
      const float norm = *norm_at + clip_eps;
      if (norm > max_norm || (clip_eps > 0.0f && norm != norm)) clip = max_norm / norm;
    }
  }

  // 1 / (1 - beta^step), without the cancellation of the first steps.
  INLINE float debias(float beta, bool enabled) const {
    return enabled ? __fdividef(-1.0f, expm1f(float(step) * logf(beta))) : 1.0f;
  }
};
