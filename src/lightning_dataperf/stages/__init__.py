"""FPS for each stage of a model, and attempts side by side."""
