"""Faster versions of the functions in `compat/kernel_table.py`, which give the same bits.

To add one, write its file here, add its row to that table and its random calls to `tests/kernels/test_exact.py`, and
run `bash scripts/libraries.sh`.
"""
