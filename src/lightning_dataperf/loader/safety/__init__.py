"""Whether workers may load a dataset: the check, and the rule for a loader that has no workers."""
