"""`DecodeCache`: caching at the decoders, beneath a dataset that nobody edits."""
