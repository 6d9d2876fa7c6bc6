"""The commands of `python -m apex`. None imports PyTorch, which may be what is broken."""
