"""The steps that every dense operator is made of: in plain PyTorch, and planned on a GPU."""
