"""From a planned batch to audio and features."""
