"""Helpers that import nothing else of ours: logging, argument checks, files, locks, random generators, batches."""
