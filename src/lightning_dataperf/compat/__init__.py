"""Every private API of Lightning and torch that we touch, and every call that needs a CUDA device."""
