"""Noticing the steps of every optimiser in this process, through torch's public hook."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


class OptimiserSteps:
    """How many there have been, and who is told of each."""

    def __init__(self) -> None:
        self.count = 0
        self.listeners: list[Callable[[Any], None]] = []
        """Each gets the optimiser."""

    def note(self, optimiser: Any, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            self.count += 1
            for listener in self.listeners.copy():
                listener(optimiser)


@functools.cache
def optimiser_steps() -> OptimiserSteps:
    """From the first call on. The hook stays, since a finalizer could remove it while torch runs the hooks."""
    steps = OptimiserSteps()
    register_optimizer_step_post_hook(steps.note)
    return steps
