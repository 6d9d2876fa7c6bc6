"""Runs a batch as one row of tokens, without its padding and without a dense mask."""
