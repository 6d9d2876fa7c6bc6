"""Ways to learn what a whole layer does."""
