"""The random numbers of a batch, which no change of the worker count may alter.

Each generator gets a seed key for the pass, from the state in which the stock loader would have found it. A batch seeds
that generator from the key and its own index. So a generator that the user fixes stays fixed, and all else varies.
"""

import dataclasses
import hashlib
import math
import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_dataperf.util import generators
from lightning_dataperf.util.generators import NAMED

FORMAT = 2
OPENCV = "opencv"
"""The name of OpenCV's generator. Its state cannot be saved, so it is seeded in workers alone."""
GLOBAL_NAMES = (*NAMED, OPENCV)
_MAX_REMEMBERED, _MAX_SAVED = 10_000, 64
_WATCHED_BATCHES = 16

SeedKey = tuple[object, ...]
"""It is hashed by its `repr`."""


class EpochPosition(NamedTuple):
    """Where a pass stands in the run, in terms that a resumed run arrives at too."""

    key: SeedKey
    """The rank, and then whatever tells this pass from the loader's others."""
    offset: int = 0
    """The batches of this epoch that came before a resume."""
    horizon: float = math.inf
    """How many batches we expect to be asked for."""


class BatchSeed(NamedTuple):
    """All that a batch's random draws depend on. A generator that has no key is left as it is."""

    keys: Mapping[str, SeedKey]
    batch_index: int

    @property
    def watches_draws(self) -> bool:
        """Noticing a draw costs as much as a small batch. If a pass's first batches make none, the main process stops
        looking, and any later draws are the stock loader's own."""
        return bool(self.keys) or self.batch_index < _WATCHED_BATCHES

    def apply(self, named: Mapping[str, Any], keep_initial_seed: bool) -> None:
        """With `keep_initial_seed`, `torch.initial_seed()` stays the process's own."""
        for number, (name, generator) in enumerate(named.items()):
            if name in self.keys:  # Held generators share a stream, so that those with one key draw alike.
                seed_generator(generator, self.digest(name), min(number, len(NAMED)), keep_initial_seed)

    def digest(self, name: str) -> bytes:
        return key_digest(*self.keys[name], self.batch_index)


@dataclasses.dataclass
class PassSeeds:
    """How one pass is seeded. A checkpoint holds it."""

    epoch_key: SeedKey
    offset: int
    latest: tuple[SeedKey | None, int]
    """What `LoaderSeeds.repeats` knew as it began."""
    reuses: int = 0
    """The earlier passes of the same persistent workers."""
    keys: dict[str, SeedKey] = dataclasses.field(default_factory=dict)
    from_workers: bool = False
    """All keys were set as the pass began. Otherwise each was set by the first batch that drew from its generator."""
    first_draws: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def stored(cls, fields: Mapping[str, Any] | Sequence[Any]) -> "PassSeeds":
        """Format 1 is a list, whose first three entries still hold."""
        if not isinstance(fields, Mapping):
            return cls(*_tuples(fields[:3]))
        own: dict[str, Any] = {
            "keys": dict(_tuples(list(fields["keys"].items()))),
            "first_draws": dict(fields["first_draws"]),
        }
        return cls(**{name: _tuples(value) for name, value in fields.items()} | own)


class LoaderSeeds:
    """Turns generators' states into seed keys, for all the passes over one loader.

    A state is its own key, except in two cases that need keys which can be worked out again: with the user's `seed`,
    and in a fit, which Lightning resumes without its random state. There a new state's key is that seed, or the
    generator's first state, with the epoch's position. A state that comes again gets the key that it had.
    """

    def __init__(
        self, seed: int | None, known: dict[str, SeedKey] | None = None, on_change: Callable[[], None] = lambda: None
    ) -> None:
        """`known` remembers states for all of one loop's loaders. `on_change` says that `state` needs saving."""
        self.seed, self.in_a_fit, self._on_change = seed, False, on_change
        self._known = {} if known is None else known
        self._first_states: dict[str, str] = {}
        self._early: dict[str, tuple[SeedKey, bool]] = {}
        """This loader's first states, each with its key and whether it came again. Scripts fix seeds from the start."""
        self._latest: tuple[SeedKey | None, int] = (None, 0)
        self._to_repeat: list[PassSeeds] = []
        self._reuses = -1
        self.base_seed: int | None = None
        """The latest that the stock loader would have drawn for its workers."""
        self.one_thread = False
        """The main process loads with one thread, so that it rounds as a worker does."""
        self.passes: list[PassSeeds] | None = None
        """While a resume point is kept: each pass since then."""

    def repeats(self, key: SeedKey) -> int:
        """How many passes came just before at this position: a shorter loader cycles, or `predict` is called again."""
        latest, repeats = self._latest
        self._latest = (key, repeats + 1 if key == latest else 0)
        return self._latest[1]

    def note_base_seed(self, base_seed: int | None) -> int:
        """Persistent workers draw none after their first pass, and go on with that one."""
        if base_seed is not None or self.base_seed is None:
            self.base_seed, self._reuses = torch.initial_seed() if base_seed is None else base_seed, -1
        return self.base_seed

    def begin_pass(self, position: EpochPosition, persistent: bool) -> PassSeeds:
        """A new record, or the one that this pass had in the run that we resume."""
        new = PassSeeds(position.key, position.offset, self._latest, self._reuses + 1 if persistent else 0)
        begun = self._to_repeat.pop(0) if self._to_repeat else new
        self._latest, self._reuses = begun.latest, begun.reuses
        if self.passes is not None:
            self.passes.append(begun)
        return begun

    def forget_states(self) -> None:
        """A new fit draws what it would on a new trainer."""
        for states in (self._known, self._first_states, self._early):
            states.clear()

    def stop_repeating(self) -> None:
        """The resumed pass is over. If nothing was left of it, it has not taken its record."""
        self._reuses, self._to_repeat = self._to_repeat[-1].reuses if self._to_repeat else self._reuses, []

    def keys_for(self, states: Mapping[str, str], epoch_key: SeedKey) -> dict[str, SeedKey]:
        keys, first_with = {}, dict[str, str]()
        for name, state in states.items():
            twin = first_with.setdefault(state, name)
            if self.seed is not None:
                own = (self.seed, *epoch_key)
                keys[name] = own if name in GLOBAL_NAMES else self._known.get(state, (*own, twin))
            elif self.in_a_fit:
                keys[name] = self._known.get(state, (self._first_state(twin, state), *epoch_key))
            else:
                keys[name] = (state, epoch_key[0])
        return keys

    def remember(self, state: str, key: SeedKey) -> None:
        if self.seed is None and not self.in_a_fit:
            return
        self._known[state] = self._known.pop(state, key)
        if len(self._known) > _MAX_REMEMBERED:
            del self._known[next(iter(self._known))]
        if state not in self._early:
            self._early |= {state: (key, False)} if len(self._early) < _MAX_SAVED else {}
        elif not self._early[state][1]:
            self._early[state] = (key, True)
            self._on_change()

    def state(self, exact: bool = True) -> dict[str, Any]:
        """Only an `exact` resume restores the generators. Any other begins with its first states again, by chance."""
        early = [[state, key, again] for state, (key, again) in self._early.items() if exact or again]
        state = {"format": FORMAT, "first": dict(self._first_states), "early": early, "one_thread": self.one_thread}
        return state | ({"latest": self._latest, "base_seed": self.base_seed, "reuses": self._reuses} if exact else {})

    def load(self, state: Mapping[str, Any], passes: Sequence[PassSeeds] = ()) -> None:
        """The next passes are seeded as `passes` were. Of format 1, only `latest` still holds."""
        self._latest, self._to_repeat = _tuples(state.get("latest", self._latest)), list(passes)
        self.base_seed, self._reuses = state.get("base_seed", self.base_seed), state.get("reuses", self._reuses)
        self._first_states, self.one_thread = dict(state.get("first", {})), state.get("one_thread", False)
        self._early = {each: (key, again) for each, key, again in _tuples(state.get("early", ()))}
        self._known.update((each, key) for each, (key, _) in self._early.items())
        self._on_change()

    def _first_state(self, name: str, state: str) -> str:
        if name not in self._first_states:
            self._first_states[name] = state
            self._on_change()
        return self._first_states[name]


def name_generators(held: Iterable[Any], known: Mapping[str, Any] = NAMED) -> dict[str, Any]:
    """The `known` generators, and then each other one of `held`, by names that a resumed run arrives at too."""
    named, seen = dict(known), set(map(id, known.values()))
    for generator in held:
        if id(generator) not in seen:
            named[f"held {len(named) - len(NAMED)}"] = generator
    return named


def key_digest(*key: object) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()


def seed_generator(generator: Any, digest: bytes, stream_number: int, keep_initial_seed: bool = False) -> None:
    stream = hashlib.shake_128(digest + stream_number.to_bytes(4, "little"))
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
        fills = generator.device.type == "cpu"
        generator.manual_seed(generator.initial_seed() if keep_initial_seed and fills else number >> 65)
        if len(state := generator.get_state()) == generators.TORCH_STATE_BYTES:
            words = generators.torch_words(state)
            words[:] = np.frombuffer(stream.digest(4 * len(words)), np.uint32)
            generator.set_state(state)


def seed_opencv(digest: bytes) -> None:
    if "cv2" in sys.modules:
        sys.modules["cv2"].setRNGSeed(int.from_bytes(digest[:4], "little") >> 1)


def _tuples(value: Any) -> Any:
    """A key that has been through JSON needs its tuples back."""
    return tuple(map(_tuples, value)) if isinstance(value, (list, tuple)) else value
