"""Which cuts go into which batch, on which rank."""
