"""The rules that need no knowledge of any library."""
