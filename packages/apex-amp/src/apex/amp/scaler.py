"""The scaler behind each loss of `amp.scale_loss`, and behind `FP16_Optimizer`."""

from apex._amp.scaler import LossScaler

__all__ = ["LossScaler"]
