"""Ordering a window's batches so that the ranks of one step get batches of like cost."""

import numpy as np

from lightning_dataperf.speech.batch_limit import BatchLimit
from lightning_dataperf.speech.planning.packing import PackedBatch, Spans

RANKS = 8
"""The length of a run of like batches. It is fixed, so that the stream is the same on any number of ranks."""


def by_cost(batches: list[PackedBatch], within: Spans, limit: BatchLimit) -> list[PackedBatch]:
    """Each run starts with the earliest batch left. No batch goes before one that holds cuts of an earlier pass."""
    sizes = np.array([len(batch.members) for batch in batches])
    members, firsts = np.concatenate([batch.members for batch in batches]), np.cumsum(sizes) - sizes
    starts, ends = np.maximum.reduceat(within[0][members], firsts), np.minimum.reduceat(within[1][members], firsts)
    costs = sizes * limit.cost(np.array([batch.padded_s for batch in batches]) / sizes)
    # Taking the nearest costs alone would leave the cheapest and the dearest batches to share the last run.
    tiers = np.argsort(np.argsort(costs, kind="stable")) // RANKS
    order: list[int] = []
    while len(order) < len(batches):
        first = int(np.isfinite(ends).argmax())
        distances = np.abs(costs - costs[first]) + (tiers != tiers[first]) * limit.max_duration
        for _ in range(min(RANKS, len(batches) - len(order))):
            order.append(int(np.where(starts < ends.min(), distances, np.inf).argmin()))
            starts[order[-1]] = ends[order[-1]] = np.inf
    return [batches[number] for number in order]
