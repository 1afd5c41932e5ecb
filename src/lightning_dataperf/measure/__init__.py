"""The step clock, the plain-loop timer, running statistics and the stack sampler."""
