// LAMB's factor on the learning rate of tensor `index`: 1 if `adapt` is off or a norm is zero.
INLINE float trust_ratio(const float* weight_norms, const float* update_norms, int index, bool adapt) {
  const float weight = weight_norms[index], update = update_norms[index];
  return adapt && weight != 0.0f && update != 0.0f ? weight / update : 1.0f;
}
