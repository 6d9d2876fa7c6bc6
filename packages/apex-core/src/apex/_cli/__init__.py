"""The commands of `python -m apex`. Only `check` imports PyTorch, which may be broken."""
