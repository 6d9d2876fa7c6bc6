"""The declaration of the family that has `fused_adam_cuda`."""
