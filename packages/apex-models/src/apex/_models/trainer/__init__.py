"""What `apex.fuse` changes in a transformers `Trainer`, beside its model."""
