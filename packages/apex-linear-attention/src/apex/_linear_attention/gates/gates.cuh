// The gates are few, and errors in the decay add up along a sequence. So these are not the fast forms.

INLINE float softplus(float x) { return (x < 0.0f ? 0.0f : x) + log1pf(expf(-fabsf(x))); }
INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
