"""The vision family: focal loss, and adapters over cuDNN and torch.distributed."""
