"""Ways to learn what a module's code computes."""
