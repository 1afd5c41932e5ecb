"""Reading a dataset's state and code, for the loader and the cache."""
