"""The layers that carry a state along their tokens: a convolution, and the gated delta rule."""
