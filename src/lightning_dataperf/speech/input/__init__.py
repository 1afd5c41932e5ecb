"""Reading and indexing the user's manifests and streams."""
