"""Where a pass gets its batches: from our own iterator, or from the stock one."""
