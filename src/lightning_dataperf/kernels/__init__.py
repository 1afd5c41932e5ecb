"""Faster versions of the functions in `compat/kernel_table.py`, which give the same bits."""
