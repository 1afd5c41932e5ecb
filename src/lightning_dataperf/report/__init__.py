"""A run's report: its schema, its files, the diagnosis and the rendering."""
