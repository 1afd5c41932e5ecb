"""Random state for one batch, from its place in the run alone."""

import hashlib
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)

# torch's serialised generator: 24 bytes of header, then the Mersenne Twister's 624 words, eight bytes apart.
_TORCH_STATE_BYTES, _TORCH_WORDS = 5056, 624
_GLOBAL_GENERATORS = (random._inst, np.random.mtrand._rand, torch.default_generator)


def batch_key(*place: object) -> bytes:
    return hashlib.blake2b(repr(place).encode(), digest_size=16).digest()


def integer_seed(key: bytes) -> int:
    return int.from_bytes(key[:8], "little") >> 1


def is_global(generator: object) -> bool:
    return any(generator is known for known in _GLOBAL_GENERATORS)


def seed_all(key: bytes, own: Sequence[Any], opencv: bool = False) -> None:
    """Seed Python, NumPy, torch and the generators that the dataset holds, each with a stream of its own."""
    for number, generator in enumerate((*_GLOBAL_GENERATORS, *own)):
        _seed(generator, hashlib.shake_128(key + number.to_bytes(4, "little")))
    if opencv and "cv2" in sys.modules:
        sys.modules["cv2"].setRNGSeed(int.from_bytes(key[:4], "little") >> 1)


def save_all(own: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [(generator, _state(generator)) for generator in (*_GLOBAL_GENERATORS, *own)]


def restore_all(saved: list[tuple[Any, Any]]) -> None:
    for generator, state in saved:
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


def drew_since(saved: list[tuple[Any, Any]]) -> bool:
    """Whether any generator has moved on from its saved state."""
    for generator, state in saved:
        now = _state(generator)
        if not (torch.equal(now, state) if isinstance(now, torch.Tensor) else repr(now) == repr(state)):
            return True
    return False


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
