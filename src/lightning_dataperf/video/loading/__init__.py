"""From a planned batch to decoded frames."""
