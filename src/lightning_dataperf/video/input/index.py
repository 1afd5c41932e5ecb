"""Looking videos up in the index, and sharing the work of probing the others among ranks and jobs."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_dataperf.datamodule import indexes
from lightning_dataperf.process import host, pool
from lightning_dataperf.util.progress import progress_bar
from lightning_dataperf.video.input.bitstream import PARAMETER_SETS
from lightning_dataperf.video.input.metadata import Video
from lightning_dataperf.video.input.probe import Probed, chunks, probe_all
from lightning_dataperf.video.input.store import Stamps, VideoIndex

_MAX_TASK_SIZE, _MIN_TASKS, _MIN_FOR_PROCESSES = 256, 8, 16
_LOCK_TIMEOUT_S = 120.0
_BAR_DELAY_S = 0.5


def lookup(stamps: Stamps, root: Path, progress: bool) -> tuple[dict[str, Video], int]:
    """Each video's metadata, and how many had to be probed because the index lacked them."""
    with contextlib.ExitStack() as stack:
        build = _IndexBuilder(stamps, index := VideoIndex(root / indexes.VIDEO, stack))
        if missing := len(stamps) - len(build.videos):
            build.run(missing, stack.enter_context(progress_bar("Indexing", "video", missing, progress, _BAR_DELAY_S)))
        index.merge()
        return build.videos, build.probed


class _IndexBuilder:
    """Probes the missing videos. Every rank makes the same tasks, and takes those that no other has locked."""

    def __init__(self, stamps: Stamps, index: VideoIndex) -> None:
        self._stamps, self._index = stamps, index
        self.videos, self.probed = self._usable(stamps), 0
        self._claimed: deque[tuple[list[str], contextlib.ExitStack]] = deque()

    def run(self, missing: int, bar: Any) -> None:
        import av  # noqa: F401  Once, rather than in each process.

        tasks = chunks(list(self._stamps), min(math.ceil(len(self._stamps) / _MIN_TASKS), _MAX_TASK_SIZE))
        workers = math.ceil(host.Host().cores()) if missing >= _MIN_FOR_PROCESSES and pool.can_fork() else 0
        try:
            claims = self._claim(tasks, bar, wait=False)
            in_pool = pool.results(probe_all, claims, workers, in_order=True, fork=True)
            self._store(in_pool if workers > 1 else map(probe_all, claims), bar)
            self._store(map(probe_all, self._claim(tasks, bar, wait=True)), bar)  # Those that other ranks had locked.
        finally:
            for _, lock in self._claimed:
                lock.close()

    def _usable(self, stamps: Stamps) -> dict[str, Video]:
        """An entry with unchecked keyframes could give wrong frames, so its video is probed again."""
        found = self._index.fresh(stamps).items()
        return {path: each for path, each in found if each.codec not in PARAMETER_SETS or each.has_checked_keyframes}

    def _claim(self, tasks: list[list[str]], bar: Any, wait: bool) -> Iterator[list[str]]:
        """Lock each unfinished task, and yield its paths that no other rank has probed meanwhile."""
        for task in tasks:
            if not (missing := {path: self._stamps[path] for path in task if path not in self.videos}):
                continue
            with contextlib.ExitStack() as lock:
                if not lock.enter_context(self._index.lock(task[0], _LOCK_TIMEOUT_S if wait else 0)) and not wait:
                    continue
                self.videos |= (found := self._usable(missing))
                bar.update(len(found))
                if paths := [path for path in missing if path not in found]:
                    self._claimed.append((paths, lock.pop_all()))
                    yield paths

    def _store(self, results: Iterator[list[Probed]], bar: Any) -> None:
        for result in results:
            paths, lock = self._claimed.popleft()
            probed = dict(zip(paths, result, strict=True))
            with lock:
                self._index.save(probed)
            self.videos |= {path: each.video for path, each in probed.items()}
            self.probed += len(paths)
            bar.update(len(paths))
