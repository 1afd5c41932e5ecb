import importlib.util

import torch

if not all(map(importlib.util.find_spec, ("numba", "torchvision"))):
    collect_ignore_glob = ["test_*.py"]
else:  # Once a process has started OpenMP's threads, a fork of it hangs in its first parallel operation.
    torch.set_num_threads(1)
