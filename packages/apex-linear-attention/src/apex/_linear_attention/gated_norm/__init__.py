"""The RMS norm with a gate."""
