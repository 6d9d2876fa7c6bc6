"""The transducer family: the joint and the loss of RNN-T."""
