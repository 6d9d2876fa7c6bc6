"""The joint: every sum of an encoder frame and a predictor step."""
