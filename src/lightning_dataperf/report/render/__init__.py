"""Reports as terminal text and as HTML."""
