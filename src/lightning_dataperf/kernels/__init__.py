"""Faster versions of Pillow's and torchvision's functions that give the same bits. Start at `table.py`."""
