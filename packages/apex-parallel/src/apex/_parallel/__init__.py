"""The implementation behind `apex.parallel`. Private."""
