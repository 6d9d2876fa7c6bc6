"""Matrix products: by cuBLASLt, by PyTorch or by our own kernel, and the choice among them."""
