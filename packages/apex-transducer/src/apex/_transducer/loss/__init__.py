"""The loss: minus the log of the probability of all alignments."""
