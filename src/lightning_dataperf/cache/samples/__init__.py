"""CachedDataset: one copy of each loaded sample for a whole node."""
