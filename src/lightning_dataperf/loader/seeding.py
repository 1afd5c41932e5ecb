"""Random state for one batch, from its place in the run alone."""

import hashlib
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_dataperf.util import generators

# torch's serialised generator: 24 bytes of header, then the Mersenne Twister's 624 words, eight bytes apart.
_TORCH_STATE_BYTES, _TORCH_WORDS = 5056, 624


def batch_key(*place: object) -> bytes:
    return hashlib.blake2b(repr(place).encode(), digest_size=16).digest()


def integer_seed(key: bytes) -> int:
    return int.from_bytes(key[:8], "little") >> 1


def seed_all(key: bytes, own: Sequence[Any], opencv: bool = False) -> None:
    """Seed Python, NumPy, torch and the generators that the dataset holds, each with a stream of its own."""
    for number, generator in enumerate((*generators.GLOBAL, *own)):
        _seed(generator, hashlib.shake_128(key + number.to_bytes(4, "little")))
    if opencv and "cv2" in sys.modules:
        sys.modules["cv2"].setRNGSeed(int.from_bytes(key[:4], "little") >> 1)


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
