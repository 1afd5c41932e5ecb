"""Which clips go into which batch, on which rank."""
