"""Clocks and running statistics."""
