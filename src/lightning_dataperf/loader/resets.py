"""Noticing that the user has reset a generator which the dataset holds.

Batches draw from seeded copies of its state, so the generator itself stays where the user put it, and a reset to that
same state would not show. We therefore mark it: we change bits of its state that no later draw depends on. The main
process may share the generator, with a sampler for one, and draws from it exactly what it would have.
"""

import random
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lightning_dataperf.util import generators

_histories: dict[int, "History"] = {}
"""For the whole process, since loaders may share a generator or be built anew. NumPy's allow no weak reference."""
RESTORED = object()
"""The `last_reset` of a generator that has not been reset since a checkpoint was loaded."""


class History:
    """Of one generator since the user last set it, or drew from it."""

    def __init__(self, generator: Any) -> None:
        self.generator, self._left_as = generator, ""
        self.update()

    @property
    def state(self) -> str:
        """The user's state, moved on once for each pass that has drawn from it."""
        return f"{self._set_to}+{self._passes}"

    def update(self) -> None:
        if (digest := generators.digest(self.generator)) != self._left_as:
            self._set_to = self._left_as = digest
            self._passes, self.last_reset = 0, object()

    def restore(self, state: str) -> None:
        """Take up the `state` of the run that we resume, whatever the generator itself holds."""
        set_to, _, passes = state.rpartition("+")
        if int(passes):
            self.count_pass()
        self._set_to, self._passes, self.last_reset = set_to, int(passes), RESTORED if int(passes) else object()

    def count_pass(self) -> None:
        self.update()
        if not self._passes:
            _mark(self.generator)
            self._left_as = generators.digest(self.generator)
        self._passes += 1


def histories(held: Iterable[Any]) -> Sequence[History]:
    for key in [key for key, history in _histories.items() if sys.getrefcount(history.generator) <= 2]:
        del _histories[key]  # Only its history, and the argument above, still refer to that generator.
    found = [_histories.get(id(each)) or _histories.setdefault(id(each), History(each)) for each in held]
    for history in found:
        history.update()
    return found


def _mark(generator: Any) -> None:
    """A Mersenne Twister uses only the top bit of its first word again. The others have a buffer that may be empty."""
    [(_, state)] = generators.save([generator])
    if isinstance(generator, random.Random):
        version, (first, *rest), gauss = state
        state = (version, (first ^ 1, *rest), gauss)
    elif not isinstance(generator, (np.random.Generator, np.random.RandomState)):
        if len(state) == generators.TORCH_STATE_BYTES:
            generators.torch_words(state)[0] ^= np.uint64(1)
    elif state["bit_generator"] == "MT19937":
        state["state"]["key"][0] ^= min(state["state"]["pos"], 1)
    elif not state.get("has_uint32", 1):
        state["uinteger"] ^= 1
    generators.restore_all([(generator, state)])
