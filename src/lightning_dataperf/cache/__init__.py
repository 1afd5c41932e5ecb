"""The two caches, and the storage beneath both."""
