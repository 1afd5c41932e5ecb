"""Whether a node loads what this one does. Its libraries, its CPU and the files at a path may all differ.

A node loads again a batch that a local worker has loaded: before it delivers any in a pass, and then from time to time.
So comparing costs this node only two digests, and the loop never waits for it.
"""

import dataclasses
import re
from typing import Any, NamedTuple

from lightning_dataperf.loader.executors.base import Task
from lightning_dataperf.loader.remote.messages import Node
from lightning_dataperf.loader.safety import leaves
from lightning_dataperf.loader.safety.evidence import Evidence
from lightning_dataperf.loader.seeds import BatchSeed

COMPARE_EVERY = 50
"""Of one node's batches."""


class LocalBatch(NamedTuple):
    """What a local worker gave for these indices and this seed."""

    indices: Any
    seed: BatchSeed
    digests: leaves.Leaves


@dataclasses.dataclass
class _Record:
    """One node in this pass."""

    matched: bool = False
    batches_until_due: int = 0
    latest: LocalBatch | None = None
    """The last that it was given to repeat."""


class Comparisons:
    """For one pass."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._records: dict[Node, _Record] = {}
        self._local: LocalBatch | None = None
        self._needs_another = False

    def expect_nodes(self) -> None:
        """The next local batch is kept for them."""
        self._needs_another = True

    def has_matched(self, node: Node) -> bool:
        return self._record(node).matched

    def note_local(self, task: Task) -> None:
        """Before the loop gets it, and may write to it. A batch that drew from an unseeded generator is no use."""
        result = task.result
        if self._needs_another and result and not result.error and set(result.drew_from) <= task.seed.keys.keys():
            self._local, self._needs_another = LocalBatch(task.indices, task.seed, _digests(result.batch)), False

    def note_remote(self, node: Node) -> None:
        self._record(node).batches_until_due -= 1

    def take_due(self, node: Node) -> LocalBatch | None:
        """The batch that this node must repeat now, if any."""
        record = self._record(node)
        if record.batches_until_due > 0:
            return None
        if self._local is record.latest:
            self._needs_another = True
            return None
        record.latest, record.batches_until_due = self._local, COMPARE_EVERY
        return record.latest

    def note_unanswered(self, node: Node) -> None:
        """The worker that was to repeat a batch has gone."""
        self._record(node).batches_until_due = 0

    def difference(self, node: Node, local: LocalBatch, batch: Any) -> str | None:
        """The path of a leaf that differs. Those that differ between any two processes show nothing."""
        differing = leaves.differing(local.digests, _digests(batch))
        for pattern in self._evidence.unprovable_patterns:
            differing = {path for path in differing if not re.fullmatch(pattern, path)}
        self._record(node).matched |= not differing
        return min(differing, default=None)

    def _record(self, node: Node) -> _Record:
        return self._records.setdefault(node, _Record())


def _digests(batch: Any) -> leaves.Leaves:
    digests = leaves.LoadDigests()
    digests.add_batch(batch)
    return digests.leaves
