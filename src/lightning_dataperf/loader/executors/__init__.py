"""Where a batch is loaded: in this process, or in worker processes."""
