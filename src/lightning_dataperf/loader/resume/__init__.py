"""Resuming any loader at the batch where it stopped."""
