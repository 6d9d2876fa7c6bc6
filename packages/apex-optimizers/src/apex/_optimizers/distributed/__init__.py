"""Optimizer state that is split over the ranks of a data-parallel job."""
