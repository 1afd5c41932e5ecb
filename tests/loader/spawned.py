"""Datasets for workers that do not fork. This module leaves Lightning out, which each of them would have to import."""

import multiprocessing.context

import torch


class Large:
    """Notes each time that it is pickled for a worker."""

    def __init__(self, values):
        self.values = values

    def __getstate__(self):
        with open("pickled.txt", "a") as file:
            print("x" * bool(multiprocessing.context.get_spawning_popen()), end="", file=file)
        return vars(self)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return int(self.values[-1 - index])


class Writing:
    def __init__(self):
        self.loads = torch.zeros(3)
        self.view = self.loads[1:]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.loads += 1
        return self.view[0].item()
