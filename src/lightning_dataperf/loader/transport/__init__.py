"""How a batch gets from a worker to the main process."""
