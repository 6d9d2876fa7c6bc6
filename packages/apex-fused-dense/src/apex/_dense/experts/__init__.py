"""The experts of a mixture model: a gated MLP for each pair of a token and one of its experts."""
