"""The states of random generators: saving them, and seeing whether anything has drawn."""

import hashlib
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
GLOBAL = (random._inst, np.random.mtrand._rand, torch.default_generator)
NAMED: dict[str, Any] = dict(zip(("python", "numpy", "torch"), GLOBAL, strict=True))
TORCH_STATE_BYTES = 5056

Saved = list[tuple[Any, Any]]


def is_held(generator: object) -> bool:
    """Whether it has a state of its own, apart from the global generators'."""
    return not isinstance(generator, random.SystemRandom) and all(generator is not known for known in GLOBAL)


def save(some: Sequence[Any]) -> Saved:
    return [(generator, _state(generator)) for generator in some]


def save_all(own: Sequence[Any]) -> Saved:
    return save((*GLOBAL, *own))


def digest(generator: Any) -> str:
    """Of its state."""
    state = _fingerprint(generator)
    return hashlib.blake2b(state if isinstance(state, bytes) else repr(state).encode(), digest_size=16).hexdigest()


def fingerprints(named: Mapping[str, Any]) -> dict[str, object]:
    """For `drawn_from`. They are quicker to take and to compare than states that can be restored."""
    return {name: _fingerprint(generator) for name, generator in named.items()}


def drawn_from(named: Mapping[str, Any], before: Mapping[str, object]) -> list[str]:
    return [name for name, generator in named.items() if _fingerprint(generator) != before[name]]


def advance(generator: Any) -> None:
    """By one number."""
    if isinstance(generator, torch.Generator):
        torch.empty((), device=generator.device).uniform_(generator=generator)
    else:
        generator.random()


def torch_words(state: torch.Tensor) -> np.ndarray:
    """A view of the Mersenne Twister's 624 words in a CPU generator's state, after its 24 bytes of header."""
    return state.numpy().view(np.uint64)[3:627]


def restore_all(saved: Saved) -> None:
    for generator, state in saved:
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


def moved_since(saved: Saved) -> list[Any]:
    """The generators that are no longer in their saved state."""
    return [generator for generator, state in saved if not same(_state(generator), state)]


def _fingerprint(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    legacy = isinstance(generator, np.random.RandomState)
    return _flat(generator.get_state(legacy=False) if legacy else generator.bit_generator.state)


def _flat(state: Any) -> bytes:
    if type(state) is dict:
        return b" ".join(map(_flat, state.values()))
    return state.tobytes() if type(state) is np.ndarray else str(state).encode()


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            state["state"]["key"] = state["state"]["key"].tolist()  # Restores ten times faster than an array.
        return state
    return generator.get_state()


def same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(same(value, other.get(key)) for key, value in one.items())
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else bool(one == other)
