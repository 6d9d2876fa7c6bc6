"""The linear attention family: the gated delta rule, and the steps of its layer around it."""
