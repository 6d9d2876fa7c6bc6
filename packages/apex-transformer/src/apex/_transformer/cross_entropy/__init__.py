"""Cross entropy of given logits."""
