"""The optimizers of 2019, whose `step` is handed scaled gradients and the model's weights."""
