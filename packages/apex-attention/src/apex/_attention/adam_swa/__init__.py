"""Adam with a 16-bit copy and a running average of the weights."""
