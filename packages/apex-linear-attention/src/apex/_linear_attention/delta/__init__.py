"""The gated delta rule, in chunks of 64 tokens."""
