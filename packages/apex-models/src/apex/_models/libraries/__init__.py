"""Each library's private names and habits, one file for each."""
