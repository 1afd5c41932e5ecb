"""Packing a window of cuts into batches.

Each batch is given a time in [0, 1), and batches are served in order of time. Each pass of a group owns a span of
that time, and its cuts go only into batches inside the span. So passes never overlap and no batch holds a cut twice,
however often a small group cycles, while the window stays long enough to sort well by length.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.speech.batch_limit import BatchLimit

PADDING_AIM, PADDING_LIMIT = 0.044, 0.049
_TIME_STEP = (math.sqrt(5) - 1) / 2  # The golden ratio spreads batches of every length evenly over every span.
_JITTER = 0.01  # So that neighbours in length do not share a batch in every pass.
_DUE_MARGIN = 1.3
_MIN_SPAN_BATCHES = 4

_Queued = tuple[int, float, float, float, int, float]
"""A cut's number, duration, the start and end of its span, its duplicate key, and the batch that should take it."""
Spans = tuple[np.ndarray, np.ndarray]
"""The start and end of each cut's span."""


class PackedBatch(NamedTuple):
    """The numbers of a batch's cuts, its time in the window, and its seconds with and without padding."""

    time: float
    members: list[int]
    padded_s: float
    audio_s: float


def spans(groups: np.ndarray, passes: np.ndarray, durations: np.ndarray, limit: BatchLimit) -> Spans:
    """For cuts in order of group, then pass. A span's width follows its cut count, but fits at least one batch."""
    batches = limit.space(durations).sum() / limit.max_duration
    begins = np.ones(len(groups), bool)
    begins[1:] = (groups[1:] != groups[:-1]) | (passes[1:] != passes[:-1])
    span = np.cumsum(begins) - 1
    cuts, group = np.bincount(span), groups[begins]
    least = np.minimum(_MIN_SPAN_BATCHES / batches, 1 / np.bincount(group)[group])
    widths = np.maximum(cuts / np.bincount(group, cuts)[group], least)
    ends = np.cumsum(widths)
    first = np.append(True, group[1:] != group[:-1])
    before = np.maximum.accumulate(np.where(first, np.append(0, ends[:-1]), 0))
    ends = np.where(np.append(first[1:], True), 1.0, (ends - before) / np.bincount(group, widths)[group])
    return np.where(first, 0.0, np.append(0, ends[:-1]))[span], ends[span]


def pack(
    durations: np.ndarray, limit: BatchLimit, key: int, within: Spans | None, duplicates: np.ndarray | None
) -> list[PackedBatch]:
    """Batch the cuts from longest to shortest. Cuts with equal `duplicates` keys never share a batch.

    Free cuts may go into any batch, and are taken a slice at a time. Constrained ones, which have a narrow span or a
    duplicate, wait in a queue for a batch that can take them.
    """
    count = len(durations)
    starts, ends = within or (np.zeros(count), np.ones(count))
    noise = shuffle.uniform(key, np.arange(count + 1))
    order = np.argsort(durations * (-1 - _JITTER * noise[1:]))
    # Only one batch in a few falls inside a narrow span, so its cuts are due that much earlier. An early cut is short
    # for its batch and pads only itself; a late one is long, and would pad every other cut.
    widths = (ends - starts)[order]
    due = np.cumsum(limit.space(durations[order])) / limit.max_duration
    due -= np.where(widths < 1, _DUE_MARGIN / widths - 1, 0)
    constrained = widths < 1
    if duplicates is not None:
        _, duplicates, copies = np.unique(duplicates, return_inverse=True, return_counts=True)
        constrained |= copies[duplicates[order]] > 1
    by_due = np.flatnonzero(constrained)[np.argsort(due[constrained], kind="stable")[::-1]]
    queued = order[by_due]
    keys = queued if duplicates is None else duplicates[queued]
    columns = (queued, durations[queued], starts[queued], ends[queued], keys, due[by_due])
    queue: list[_Queued] = list(zip(*(column.tolist() for column in columns), strict=True))
    free, lengths = order[~constrained].tolist(), durations[order[~constrained]]
    free_due = np.append(due[~constrained], math.inf)
    longest_left, free_s = np.append(np.maximum.accumulate(lengths[::-1])[::-1], 0), np.append(0, np.cumsum(lengths))

    batches, time, at, draining = [], float(noise[0]), 0, False
    while queue or at < len(free):
        time = math.nextafter(min(cut[3] for cut in queue), 0) if draining else (time + _TIME_STEP) % 1
        next_longest_s = longest_left.item(at)
        members, taken, ran_out = _take(queue, time, free_due.item(at) + 1, next_longest_s, limit)
        longest_s, audio_s = max(taken, default=0.0), math.fsum(taken)
        if at < len(free):
            longest_s = max(longest_s, next_longest_s)
            end = min(at + limit.size(longest_s) - len(members), len(free))
            members += free[at:end]
            audio_s, at = audio_s + (free_s.item(end) - free_s.item(at)), end
        else:
            draining |= ran_out
        if members:
            batches.append(PackedBatch(time, members, len(members) * longest_s, audio_s))
    return batches


def _take(
    queue: list[_Queued], time: float, due_by: float, longest_s: float, limit: BatchLimit
) -> tuple[list[int], list[float], bool]:
    """The queued cuts for one batch, their durations, and whether the queue had no more for it."""
    members: dict[int, int] = {}
    taken: list[float] = []
    passed: list[_Queued] = []
    size = limit.size(longest_s) if queue and longest_s else 0
    while queue and queue[-1][5] <= due_by:
        member, duration, start, end, duplicate, _ = queue[-1]
        if not start <= time < end or duplicate in members:
            passed.append(queue.pop())
            continue
        if duration > longest_s:
            longest_s, size = duration, limit.size(duration)
        if len(taken) >= size:
            break
        queue.pop()
        members[duplicate] = member
        taken.append(duration)
    ran_out = not queue
    queue += passed[::-1]
    return list(members.values()), taken, ran_out


def padding(batches: list[PackedBatch]) -> float:
    """As a fraction of the padded seconds."""
    return 1 - sum(batch.audio_s for batch in batches) / sum(batch.padded_s for batch in batches)


def split(
    batches: list[PackedBatch], durations: np.ndarray, least: int = 0, most_padding: float = 1.0
) -> list[PackedBatch]:
    """Split the most padded batches in two, until there are `least` and they pad no more than `most_padding`.

    Splitting to reduce padding at most triples their number: past that, small batches waste more than padding does.
    """
    audio_s = sum([batch.audio_s for batch in batches])
    padding_s = sum([batch.padded_s for batch in batches]) - audio_s
    if len(batches) >= least and padding_s <= most_padding * (audio_s + padding_s):
        return sorted(batches)
    heap = [_by_padding(batch) for batch in batches]
    heapq.heapify(heap)
    while len(heap) < least or (padding_s > most_padding * (audio_s + padding_s) and len(heap) < 3 * len(batches)):
        if len(heap[0][-1].members) > 1:
            worst = heapq.heappop(heap)[-1]
        elif len(heap) < least and (divisible := [entry for entry in heap if len(entry[-1].members) > 1]):
            heap.remove(first := min(divisible))
            heapq.heapify(heap)
            worst = first[-1]
        else:
            break
        padding_s -= worst.padded_s
        for half in _halves(worst, durations):
            heapq.heappush(heap, _by_padding(half))
            padding_s += half.padded_s
    return sorted(entry[-1] for entry in heap)


def _by_padding(batch: PackedBatch) -> tuple[float, int, PackedBatch]:
    return -int((batch.padded_s - batch.audio_s) * 1e6), -len(batch.members), batch


def _halves(batch: PackedBatch, durations: np.ndarray) -> list[PackedBatch]:
    members = np.array(batch.members)
    members = members[np.argsort(-durations[members], kind="stable")]
    lengths, size = durations[members].tolist(), len(members)
    at = max(range(1, size), key=lambda at: ((size - at) * (lengths[0] - lengths[at]), -abs(2 * at - size)))
    parts = (slice(at), slice(at, None))
    return [
        PackedBatch(batch.time, members[part].tolist(), len(lengths[part]) * lengths[part][0], math.fsum(lengths[part]))
        for part in parts
    ]


def for_evaluation(
    durations: np.ndarray, limit: BatchLimit, duplicates: np.ndarray | None, world_size: int
) -> list[PackedBatch]:
    """Every cut once. If there are enough cuts, the ranks get equal numbers of batches."""
    batches = split(pack(durations, limit, 0, None, duplicates), durations, most_padding=PADDING_LIMIT)
    return split(batches, durations, least=math.ceil(len(batches) / world_size) * world_size)
