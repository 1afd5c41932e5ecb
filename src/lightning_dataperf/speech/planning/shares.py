"""The arithmetic of a mix: each group's share of the cuts, and its whole number of them."""

import numpy as np

from lightning_dataperf.speech.options import Options
from lightning_dataperf.speech.planning.groups import Groups


def wanted(groups: Groups, options: Options) -> np.ndarray:
    """As shares of the cuts, even where the user counts audio."""
    if options.weights is None:
        sizes = groups.seconds if options.by_duration else groups.sizes
        weights = (sizes / sizes.max()) ** options.alpha
    else:
        weights = np.array([options.weights[name] for name in groups.names])
        weights = weights / weights.max()
    weights = np.maximum(weights, 1e-12)
    return normalised(weights * groups.sizes / groups.seconds if options.by_duration else weights)


def of_audio(shares: np.ndarray, groups: Groups) -> np.ndarray:
    return normalised(shares * groups.seconds / groups.sizes)


def normalised(weights: np.ndarray) -> np.ndarray:
    shares: np.ndarray = weights / weights.sum()
    return shares


def cuts_a_batch(shares: np.ndarray, groups: Groups, cap: float) -> float:
    return float(min(cap / (shares * groups.seconds / groups.sizes).sum(), groups.sizes.sum()))


def reachable(shares: np.ndarray, groups: Groups, cap: float) -> np.ndarray:
    """A group can give each batch all of its cuts, and no more. What it cannot take goes to the others."""
    found = shares
    for _ in range(8):  # The limits follow the batch's size, which follows the shares.
        found = _capped(shares, groups.sizes / cuts_a_batch(found, groups, cap))
    return found


def _capped(shares: np.ndarray, limits: np.ndarray) -> np.ndarray:
    full = np.zeros(len(shares), bool)
    found = shares
    while (over := ~full & (found > limits)).any():
        full |= over
        if full.all():
            return normalised(limits)
        found = np.where(full, limits, shares * (1 - limits[full].sum()) / shares[~full].sum())
    return found


def counts(shares: np.ndarray, phases: np.ndarray, total: int) -> np.ndarray:
    """How many of the stream's first `total` cuts each group gives. Its k-th is due at `(k + phase) / share`."""
    slack = len(shares) + 1
    least = np.ceil(max(total - slack, 0) * shares - phases).astype(np.int64)
    most = np.ceil((total + slack) * shares - phases).astype(np.int64)
    group, draw = spread(least, most)
    first = np.argsort((draw + phases[group]) / shares[group], kind="stable")[: total - least.sum()]
    found: np.ndarray = least + np.bincount(group[first], minlength=len(shares))
    return found


def spread(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For ranges laid end to end: the range that each element is from, and the element."""
    lengths = ends - starts
    owner = np.repeat(np.arange(len(starts)), lengths)
    return owner, np.arange(len(owner)) + (starts - (np.cumsum(lengths) - lengths))[owner]
