"""What belongs to a whole pass through a list of like layers."""
