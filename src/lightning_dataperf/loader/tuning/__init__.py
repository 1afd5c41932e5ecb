"""Choosing the settings."""
