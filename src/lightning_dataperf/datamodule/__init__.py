"""What the speech and video datamodules share."""
