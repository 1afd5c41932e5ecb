"""CachedDataset: one decoded copy of each sample for a whole node."""
