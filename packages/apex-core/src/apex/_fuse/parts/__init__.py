"""What a module computes now, for the rules that take over its work."""
