"""Helpers that know nothing of the rest: logging, argument checks, files, locks, random generators, batches."""
