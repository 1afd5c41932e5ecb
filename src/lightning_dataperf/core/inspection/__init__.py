"""Looking inside a dataset: what its objects are, what its code refers to, and whether it has changed."""
