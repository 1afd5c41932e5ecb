"""Shuffles that are computed, not stored. They use no library's RNG, so checkpoints stay valid after upgrades."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike

_ROUNDS = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)
_STEPS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))
_LAST_SHIFT, _HALF = np.uint64(31), np.uint64(32)
_ROUND_KEYS = ((np.arange(_ROUNDS, dtype=np.uint64) << np.uint64(40)) + np.uint64(1))[:, None] * _ODD


def key_for(*place: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest(), "little")


def mix(key: ArrayLike, values: ArrayLike) -> np.ndarray:
    """64 random bits for each value (SplitMix64's finaliser)."""
    return _splitmix64((np.atleast_1d(values).astype(np.uint64) + np.uint64(1)) * _ODD + np.asarray(key, np.uint64))


def _splitmix64(bits: np.ndarray) -> np.ndarray:
    for shift, factor in _STEPS:
        bits ^= bits >> shift
        bits *= factor
    bits ^= bits >> _LAST_SHIFT
    return bits


def uniform(key: ArrayLike, values: ArrayLike) -> np.ndarray:
    """A number in [0, 1) for each value."""
    fractions: np.ndarray = (mix(key, values) >> np.uint64(11)) * 2.0**-53
    return fractions


def permute(key: ArrayLike, places: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    """The element at each place of a shuffled `range(size)`. Each place may have a key and a size of its own."""
    given = np.broadcast_arrays(np.asarray(key, np.uint64), np.atleast_1d(places), sizes)
    keys, found, size = (array.astype(np.uint64) for array in given)
    side = np.ceil(np.sqrt(size)).astype(np.uint64)
    found = _feistel(keys, found, side)
    outside = np.flatnonzero(found >= size)
    while len(outside):  # The square is a little larger than the range, so values outside it are permuted again.
        found[outside] = _feistel(keys[outside], found[outside], side[outside])
        outside = outside[found[outside] >= size[outside]]
    return found.astype(np.int64)


def _feistel(keys: np.ndarray, values: np.ndarray, side: np.ndarray) -> np.ndarray:
    left, right = np.divmod(values, side)
    for round_keys in _ROUND_KEYS + keys:
        total = _splitmix64(right * _ODD + round_keys)
        total >>= _HALF
        total *= side
        total >>= _HALF
        total += left
        left, right = right, np.minimum(total, total - side)  # Unsigned, so this is `total % side`.
    square: np.ndarray = left * side + right
    return square
