"""Loading planned batches ahead of the loop, in threads that end with the pass."""

import itertools
import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_dataperf.measure import labels
from lightning_dataperf.video.input.catalogue import Catalogue
from lightning_dataperf.video.input.probe import BadVideo, reason
from lightning_dataperf.video.loading.decoding import DecoderPool
from lightning_dataperf.video.loading.memory import HostMemory
from lightning_dataperf.video.loading.pipelines import Size
from lightning_dataperf.video.loading.transforms import Transform, TransformRunner
from lightning_dataperf.video.planning.clips import BLANK, Clip, ClipRules

_READERS_PER_DECODER = 3
_MAX_REPLACEMENTS = 100

_Decoded = tuple[dict[str, Any] | None, dict[str, str]]
"""A batch, or `None` if none of its clips could be decoded, and the fault of each skipped clip."""


@dataclass(frozen=True)
class VideoSettings:
    """The validated arguments that loading needs, and DALI's failures so far for each codec."""

    rules: ClipRules
    batch_size: int
    size: Size | None
    transform: Transform | None
    skips: bool
    dali_failures: dict[str, int] = field(default_factory=dict)


class BatchPlan(NamedTuple):
    """The clips that one batch should hold."""

    step: int
    clips: list[Clip]
    replacements: Iterable[Clip] | None = None
    """For clips that cannot be decoded. If `None`, such clips are dropped from the batch."""


@labels.stage("video_decode")
class BatchDecoder:
    """Decodes the batches of one pass ahead of the loop, and applies `transform`."""

    def __init__(
        self,
        catalogue: Catalogue,
        settings: VideoSettings,
        shape: Size | None,
        memory: HostMemory,
        threads: int,
        key: int,
    ) -> None:
        """`shape` is that of every frame before `transform`, if they have one."""
        self._catalogue, self._settings, self._shape, self._memory = catalogue, settings, shape, memory
        self._threads = threads
        self._decoders = DecoderPool(threads, settings.size, memory.gpu, settings.dali_failures)
        self._transform = None
        if settings.transform is not None:
            self._transform = TransformRunner(settings.transform, settings.batch_size, threads, memory, key)

    def load(
        self, plans: Iterator[BatchPlan], note_skipped: Callable[[dict[str, str]], None]
    ) -> Generator[dict[str, Any], None, None]:
        readers = ThreadPoolExecutor(self._threads * _READERS_PER_DECODER, "dataperf-video")
        collator = ThreadPoolExecutor(1, "dataperf-batch")

        def begin(plan: BatchPlan) -> Future[_Decoded]:
            slots = self._slots(plan.clips)
            parts = [readers.submit(self._decode_into, plan.clips, slots, run) for run in self._runs(plan.clips)]
            return collator.submit(self._collate, plan, slots, parts)

        try:
            # The first batch loads alone, since the loop is waiting for it.
            ahead = deque(map(begin, itertools.islice(plans, 1)))
            depth = 1 + math.ceil(self._threads * _READERS_PER_DECODER / self._settings.batch_size)
            while ahead:
                batch, faults = ahead.popleft().result()
                ahead.extend(map(begin, itertools.islice(plans, depth - len(ahead))))
                note_skipped(faults)
                if batch is not None:
                    yield batch | {"frames": self._memory.to_tensor(batch["frames"])}
        finally:
            if not sys.is_finalizing():  # The threads have ended by then, and the modules are half gone.
                self._close(collator, readers)

    def _close(self, *pools: ThreadPoolExecutor) -> None:
        for threads in pools:
            threads.shutdown(wait=False, cancel_futures=True)
        for threads in pools:
            threads.shutdown()
        self._decoders.close()
        if self._transform is not None:
            self._transform.close()

    def _slots(self, clips: Sequence[Clip]) -> Any:
        length = self._settings.rules.length
        if self._shape is not None:
            return self._memory.empty((len(clips), length, *self._shape, 3))
        return [self._memory.empty((length, *self._catalogue.video(clip.row).upright_size, 3)) for clip in clips]

    def _runs(self, clips: Sequence[Clip]) -> list[list[int]]:
        """Clips that overlap or follow closely in one row are decoded together."""
        runs: list[list[int]] = []
        for place, (row, _, frames) in enumerate(clips):
            last = clips[place - 1]
            if place and row == last.row and last.frames[0] <= frames[0] <= max(last.frames) + _largest_gap(frames):
                runs[-1].append(place)
            else:
                runs.append([place])
        return runs

    def _decode_into(self, clips: Sequence[Clip], slots: Any, run: list[int]) -> dict[int, str]:
        """Returns what is wrong with each clip that could not be decoded."""
        import av

        places = defaultdict(list)
        for place in run:
            for time, number in enumerate(clips[place].frames):
                places[number].append((place, time))

        def scatter(numbers: Sequence[int], frames: Any) -> None:
            for at, number in enumerate(numbers):
                for place, time in places[number]:
                    slots[place][time] = frames[at]

        def consume(numbers: Sequence[int], frames: Any) -> None:
            self._memory.run_synchronised(lambda: scatter(numbers, self._memory.view(frames)))

        if BLANK in places:
            self._memory.run_synchronised(lambda: scatter([BLANK], [0]))
        try:
            with self._catalogue.open(clips[run[0]].row) as (file, video):
                self._decoders.decode(file, video, sorted(places.keys() - {BLANK}), consume)
        except (BadVideo, av.FFmpegError, OSError) as error:
            if len(run) == 1:
                return {run[0]: reason(error)}
            return {place: fault for one in run for place, fault in self._decode_into(clips, slots, [one]).items()}
        return {}

    def _collate(self, plan: BatchPlan, slots: Any, parts: list[Future[dict[int, str]]]) -> _Decoded:
        clips, failed = list(plan.clips), {place: fault for part in parts for place, fault in part.result().items()}
        faults = {self._name(clips[place]): fault for place, fault in failed.items()}
        if faults and not self._settings.skips:
            name, fault = next(iter(faults.items()))
            raise RuntimeError(f'{name} {fault}. Fix or remove the video, or pass `on_error="skip"`.')
        if faults and plan.replacements is not None:
            for place in failed:
                self._replace_clip(clips, slots, place, iter(plan.replacements), faults)
        elif faults:
            kept = [place for place in range(len(clips)) if place not in failed]
            if not kept:
                return None, faults
            clips = [clips[place] for place in kept]
            is_list = self._shape is None
            slots = [slots[place] for place in kept] if is_list else self._memory.run_synchronised(lambda: slots[kept])
        frames = slots if self._transform is None else self._transformed(self._transform, plan.step, slots, clips)
        return {"frames": frames} | self._describe(clips), faults

    def _describe(self, clips: list[Clip]) -> dict[str, Any]:
        """Every key of a batch but `frames`."""
        catalogue, rows = self._catalogue, np.array([clip.row for clip in clips])
        numbers = np.array([clip.frames for clip in clips], np.int64)
        found = {
            "label": torch.from_numpy(catalogue.labels_of(rows)),
            "frame_num": torch.from_numpy(numbers[:, 0].copy()),
            "path": list(map(catalogue.path, rows)),
        }
        if not self._settings.rules.sampled:
            return found
        times_s = np.array([catalogue.times_s(clip.row)[clip.frames] for clip in clips])
        return found | {
            "frame_nums": torch.from_numpy(numbers),
            "timestamps": torch.from_numpy(np.where(numbers == BLANK, np.nan, times_s)),
            "row": torch.from_numpy(catalogue.places_in_list[rows]),
            "view": torch.from_numpy(np.array([clip.view for clip in clips], np.int64)),
        }

    def _replace_clip(
        self, clips: list[Clip], slots: Any, place: int, others: Iterator[Clip], faults: dict[str, str]
    ) -> None:
        for clips[place] in itertools.islice(others, _MAX_REPLACEMENTS):
            if self._shape is None:
                slots[place] = self._slots([clips[place]])[0]
            if not (failed := self._decode_into(clips, slots, [place])):
                return
            faults[self._name(clips[place])] = failed[place]
        name, fault = next(iter(faults.items()))
        raise RuntimeError(f"{_MAX_REPLACEMENTS} clips in a row could not be decoded. The first: {name} {fault}.")

    def _transformed(self, transform: TransformRunner, step: int, slots: Any, clips: list[Clip]) -> Any:
        result = transform.run(step, list(slots))
        if len(shapes := list(dict.fromkeys(result.shape()))) > 1:
            other = self._name(clips[result.shape().index(shapes[1])])
            raise ValueError(
                f"After `{transform.argument}`, {self._name(clips[0])} has the shape {shapes[0]}, and {other} "
                f"{shapes[1]}. Pass `size`, or resize in `{transform.argument}`."
            )
        return self._memory.copy(result.as_tensor())

    def _name(self, clip: Clip) -> str:
        return f"{self._catalogue.name(clip.row)}, from frame {clip.frames[0]},"


def _largest_gap(frames: list[int]) -> int:
    return max((later - earlier for earlier, later in itertools.pairwise(frames)), default=1)
