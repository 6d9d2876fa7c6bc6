"""A linear layer and its cross entropy, without the full logits."""
