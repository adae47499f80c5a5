"""Monarch's paths for the parts of the tensor engine."""
