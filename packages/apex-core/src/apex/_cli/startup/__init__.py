"""A folder that `apex run` puts on the PYTHONPATH of its command, for its one module."""
