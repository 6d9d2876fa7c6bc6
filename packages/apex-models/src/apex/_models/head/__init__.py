"""The head and the loss, without the logits."""
