"""The implementation behind softmax, rotary embedding and cross entropy. Private."""
