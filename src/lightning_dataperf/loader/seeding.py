"""Random state for one batch, from its place in the run alone."""

import hashlib
import random
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_dataperf.util import generators

_MAX_REMEMBERED = 10_000
# torch's serialised generator: 24 bytes of header, then the Mersenne Twister's 624 words, eight bytes apart.
_TORCH_STATE_BYTES, _TORCH_WORDS = 5056, 624


Place = tuple[object, ...]
"""The seed, rank, epoch and whatever else tells one pass from all others."""


class BatchSeed(NamedTuple):
    """All that a batch's random draws depend on."""

    place: Place
    position: int = 0
    held: tuple[Place, ...] = ()
    """The places for the generators that the dataset holds. Any further generator follows `place`."""

    @property
    def key(self) -> bytes:
        return batch_key(*self.place, self.position)

    @property
    def integer(self) -> int:
        return int.from_bytes(self.key[:8], "little") >> 1

    def apply(self, held: Sequence[Any]) -> None:
        """Seed Python, NumPy, torch, OpenCV and the `held` generators, each with a stream of its own."""
        key = self.key
        keys = [key] * len(generators.GLOBAL) + [batch_key(*place, self.position) for place in self.held]
        for number, generator in enumerate((*generators.GLOBAL, *held)):
            source = keys[number] if number < len(keys) else key
            _seed(generator, hashlib.shake_128(source + number.to_bytes(4, "little")))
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
        self._left_as: dict[int, str] = {}
        self._used: dict[object, Place] = {}

    def place(self, base_seed: int | None, moment: Place) -> Place:
        """For the global generators. `base_seed` is `None` if the stock loader would have drawn none for this pass."""
        if self.seed is None:
            self.seed = base_seed
            self._on_change()
        place = (self.seed, *moment)
        return place if self._explicit or base_seed is None else self._remember(base_seed, place)

    def held_places(self, held: Sequence[Any], moment: Place) -> tuple[Place, ...]:
        places = []
        for number, generator in enumerate(held):
            state = generators.digest(generator)
            untouched = self._left_as.get(number) == state
            if number == len(self.origins) or (number in self._left_as and not untouched):
                self.origins[number : number + 1] = [state]
                self._on_change()
            self._left_as[number] = state
            place = (self.seed if self._explicit else self.origins[number], *moment)
            places.append(place if untouched else self._remember((number, state), place))
        return tuple(places)

    def move_on(self, held: Sequence[Any], numbers: Iterable[int]) -> None:
        """Once a pass, for the generators that loading drew from. Only thus does a reset show."""
        for number in numbers:
            _seed(held[number], hashlib.shake_128(generators.digest(held[number]).encode()))
            self._left_as[number] = generators.digest(held[number])

    def _remember(self, source: object, place: Place) -> Place:
        return (
            self._used.setdefault(source, place) if len(self._used) < _MAX_REMEMBERED else self._used.get(source, place)
        )


def batch_key(*place: object) -> bytes:
    return hashlib.blake2b(repr(place).encode(), digest_size=16).digest()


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
        if len(state) == _TORCH_STATE_BYTES:
            words = state.numpy().view(np.uint64)
            words[3 : 3 + _TORCH_WORDS] = np.frombuffer(stream.digest(4 * _TORCH_WORDS), np.uint32)
            generator.set_state(state)
