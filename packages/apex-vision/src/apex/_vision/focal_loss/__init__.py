"""Sigmoid focal loss, summed over anchors and classes."""
