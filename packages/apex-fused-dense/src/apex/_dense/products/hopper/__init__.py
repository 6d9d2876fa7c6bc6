"""Our own matrix product for compute capability 9.0, with the next step in its epilogue."""
