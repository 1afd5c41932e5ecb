"""Faster versions of Pillow's and torchvision's functions that give the same bits. `compat/kernel_table.py` lists them."""
