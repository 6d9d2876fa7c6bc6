"""The rules for single modules and their statements."""
