"""Sampling Python stacks from a thread inside each process that loads data. Importing this loads no torch."""
