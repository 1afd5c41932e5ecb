"""Worker processes, and the batches in flight among them."""
