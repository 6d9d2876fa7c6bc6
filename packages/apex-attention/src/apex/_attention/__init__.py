"""The attention family: adapters over PyTorch's attention, and OpenFold's optimizer."""
