"""Sigmoid focal loss. As in Apex, `focal_loss` is the submodule that holds the function."""

from apex.contrib.focal_loss import focal_loss

__all__ = ["focal_loss"]
