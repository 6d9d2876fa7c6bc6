"""The gated delta rule, and the other steps of a layer that is built on it."""

import apex._linear_attention  # noqa: F401
