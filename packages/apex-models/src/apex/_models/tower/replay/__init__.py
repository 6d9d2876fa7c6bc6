"""Replays the forward and backward of a model's layers as CUDA graphs."""
