"""Random state for one batch, from its place in the run alone."""

import dataclasses
import hashlib
import random
import sys
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_dataperf.loader import resets
from lightning_dataperf.util import generators

_MAX_REMEMBERED = 10_000
_MAX_SAVED = 8
"""Of each kind of remembered source. A script that seeds alike before each pass does so from its first passes on."""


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


@dataclasses.dataclass
class PassSeeds:
    """How one pass is seeded."""

    place: Place
    offset: int
    latest: tuple[Place | None, int]
    """What `Seeds.repeats` knew as it began."""
    held: tuple[tuple[Place, int], ...] = ()
    counted: tuple[int, ...] = ()
    """The held generators that it has drawn from."""

    @classmethod
    def stored(cls, fields: Sequence[Any]) -> "PassSeeds":
        return cls(*_tuples(fields))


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
        self._latest: tuple[Place | None, int] = (None, 0)
        self.passes: list[PassSeeds] | None = None
        """While a resume point is kept: each pass since then."""
        self._to_repeat: list[PassSeeds] = []

    def repeats(self, place: Place) -> int:
        """How many passes came before at this same place: a shorter loader cycles, or `predict` is called again."""
        latest, repeats = self._latest
        self._latest = (place, repeats + 1 if place == latest else 0)
        return self._latest[1]

    def begin_pass(self, place: Place, offset: int) -> PassSeeds:
        """A new record, or the one that this pass had in the run that we resume."""
        begun = self._to_repeat.pop(0) if self._to_repeat else PassSeeds(place, offset, self._latest)
        self._latest = begun.latest
        if self.passes is not None:
            self.passes.append(begun)
        return begun

    def stop_repeating(self) -> None:
        """The resumed pass is over. If nothing was left of it, it has not taken its place."""
        self._to_repeat = []

    def state(self) -> dict[str, Any]:
        used = [[each for each in self._used.items() if type(each[0]) is kind][:_MAX_SAVED] for kind in (int, str)]
        return {"seed": self.seed, "origins": list(self.origins), "latest": self._latest, "used": used[0] + used[1]}

    def load(self, state: dict[str, Any], passes: Sequence[PassSeeds]) -> None:
        """The next passes are seeded as `passes` were. A `seed` that the user has given stays."""
        self.seed = self.seed if self._explicit else state["seed"]
        self.origins, self._latest = list(state["origins"]), _tuples(state["latest"])
        self._resets_seen = dict.fromkeys(range(len(self.origins)), resets.RESTORED)
        self._used, self._to_repeat = dict(_tuples(state["used"])), list(passes)
        self._on_change()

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


def _tuples(value: Any) -> Any:
    """A place is hashed by its `repr`, so one that has been through JSON needs its tuples back."""
    return tuple(map(_tuples, value)) if isinstance(value, (list, tuple)) else value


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
