"""Whether a copy of the dataset in another process gives what the original would."""
