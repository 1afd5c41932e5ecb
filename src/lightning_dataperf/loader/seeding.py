"""Random state for one batch, from its place in the run alone."""

import hashlib
import random
import sys
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_dataperf.loader import resets
from lightning_dataperf.util import generators

_MAX_REMEMBERED = 10_000


Place = tuple[object, ...]
"""The seed, rank, epoch and whatever else tells one pass from all others."""


class BatchSeed(NamedTuple):
    """All that a batch's random draws depend on."""

    place: Place
    position: int = 0
    held: tuple[tuple[Place, int], ...] = ()
    """The place and stream number of each generator that the dataset holds."""

    @property
    def key(self) -> bytes:
        return batch_key(*self.place, self.position)

    @property
    def integer(self) -> int:
        return int.from_bytes(self.key[:8], "little") >> 1

    def apply(self, held: Sequence[Any] = (), streams: Sequence[int] = (), reseeded: Container[int] = ()) -> None:
        """Seed Python, NumPy, torch, OpenCV and the `held` generators.

        One that has no place in `self.held`, or that a worker has `reseeded`, follows `place` and its `streams` entry.
        """
        key = self.key
        for number, generator in enumerate(generators.GLOBAL):
            _seed(generator, _stream(key, number))
        for number, (generator, stream) in enumerate(zip(held, streams, strict=True)):
            known = number < len(self.held) and number not in reseeded
            place, stream = self.held[number] if known else (self.place, stream)
            _seed(generator, _stream(batch_key(*place, self.position), len(generators.GLOBAL) + stream))
        if "cv2" in sys.modules:
            sys.modules["cv2"].setRNGSeed(int.from_bytes(key[:4], "little") >> 1)


class Seeds:
    """Gives each pass over one loader its places. A source of randomness that is reset gets its earlier place again."""

    def __init__(self, seed: int | None, on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is called when `seed` or `origins` change: a resumed run needs those two."""
        self._explicit, self._on_change = seed is not None, on_change
        self.seed = seed
        """The user's, or else the first base seed that the stock loader would have drawn."""
        self.origins: list[str] = []
        """For each held generator, its state as we first saw it or as the user last set it."""
        self._resets_seen: dict[int, object] = {}
        self._used: dict[object, Place] = {}

    def place(self, base_seed: int | None, moment: Place) -> Place:
        """For the global generators. `base_seed` is `None` if the stock loader would have drawn none for this pass."""
        if self.seed is None:
            self.seed = base_seed
            self._on_change()
        place = (self.seed, *moment)
        return place if self._explicit or base_seed is None else self._remember(base_seed, place)

    def held_places(self, held: Sequence[Any], moment: Place) -> list[tuple[Place, int]]:
        places = []
        for number, history in enumerate(resets.histories(held)):
            seen, self._resets_seen[number] = self._resets_seen.get(number), history.last_reset
            if number == len(self.origins) or seen not in (None, history.last_reset):
                self.origins[number : number + 1] = [history.state]
                self._on_change()
            origin = self.origins[number]
            place = (self.seed if self._explicit else origin, *moment)
            places.append(place if seen is history.last_reset else self._remember(origin, place))
        return list(zip(places, stream_numbers(self.origins[: len(held)]), strict=True))

    def _remember(self, source: object, place: Place) -> Place:
        return (
            self._used.setdefault(source, place) if len(self._used) < _MAX_REMEMBERED else self._used.get(source, place)
        )


def stream_numbers(states: Sequence[str]) -> list[int]:
    """Generators in equal states share a stream, so that an image and its mask still get the same crop."""
    first: dict[str, int] = {}
    return [first.setdefault(state, number) for number, state in enumerate(states)]


def batch_key(*place: object) -> bytes:
    return hashlib.blake2b(repr(place).encode(), digest_size=16).digest()


def _stream(key: bytes, number: int) -> Any:
    return hashlib.shake_128(key + number.to_bytes(4, "little"))


def _seed(generator: Any, stream: Any) -> None:
    entropy = stream.digest(16)
    number = int.from_bytes(entropy, "little")
    if isinstance(generator, random.Random):
        generator.seed(number)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(np.frombuffer(entropy, np.uint32))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    else:
        # `manual_seed` keeps 32 bits, so two of 100,000 batches would likely share their draws. Fill the whole state.
        generator.manual_seed(number >> 65)
        state = generator.get_state()
        if len(state) == generators.TORCH_STATE_BYTES:
            words = generators.torch_words(state)
            words[:] = np.frombuffer(stream.digest(4 * len(words)), np.uint32)
            generator.set_state(state)
