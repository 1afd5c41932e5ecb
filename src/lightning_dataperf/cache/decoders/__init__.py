"""`DecodeCache`: caching at the image decoders, beneath a dataset that nobody edits."""
