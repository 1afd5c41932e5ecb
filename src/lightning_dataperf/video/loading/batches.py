"""Loading planned batches ahead of the loop, in threads that end with the pass."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.measure import labels
from lightning_dataperf.video.input.catalogue import Catalogue
from lightning_dataperf.video.input.probe import BadVideo, reason
from lightning_dataperf.video.loading import pipelines
from lightning_dataperf.video.loading.decoding import DecoderPool
from lightning_dataperf.video.loading.memory import HostMemory
from lightning_dataperf.video.loading.pipelines import DaliPipeline, Size
from lightning_dataperf.video.planning.clips import BLANK, Clip, ClipRules

_READERS_PER_DECODER = 3
_STEPS_PER_SEED = 32
_MAX_REPLACEMENTS = 100

_Decoded = tuple[dict[str, Any] | None, dict[str, str]]
"""A batch, or `None` if none of its clips could be decoded, and the fault of each skipped clip."""


@dataclass(frozen=True)
class VideoSettings:
    """The validated arguments that loading needs, and DALI's failures so far for each codec."""

    rules: ClipRules
    batch_size: int
    size: Size | None
    transform: Callable[[Any], Any] | None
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
        self._threads, self._key = threads, key
        self._decoders = DecoderPool(threads, settings.size, memory.gpu, settings.dali_failures)
        self._transform: DaliPipeline | None = None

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
            for threads in (collator, readers):
                threads.shutdown(wait=False, cancel_futures=True)
            for threads in (collator, readers):
                threads.shutdown()
            self._decoders.close()
            if self._transform is not None:
                self._transform.close()

    def _slots(self, clips: Sequence[Clip]) -> Any:
        length = self._settings.rules.length
        if self._shape is not None:
            return self._memory.empty((len(clips), length, *self._shape, 3))
        return [self._memory.empty((length, *self._catalogue.video(row).upright_size, 3)) for row, _ in clips]

    def _runs(self, clips: Sequence[Clip]) -> list[list[int]]:
        """Clips that follow closely in one row are decoded together."""
        runs: list[list[int]] = []
        for place, (row, first) in enumerate(clips):
            if place and row == clips[place - 1][0] and 0 <= first - clips[place - 1][1] <= self._settings.rules.span:
                runs[-1].append(place)
            else:
                runs.append([place])
        return runs

    def _decode_into(self, clips: Sequence[Clip], slots: Any, run: list[int]) -> dict[int, str]:
        """Returns what is wrong with each clip that could not be decoded."""
        import av

        catalogue, row = self._catalogue, clips[run[0]][0]
        each = [self._settings.rules.frames(clips[place][1], int(catalogue.ends[row])) for place in run]
        numbers = sorted(set(itertools.chain(*each)) - {BLANK})
        at = {number: place for place, number in enumerate(numbers)}

        def scatter(frames: Any) -> None:
            for place, wanted in zip(run, each, strict=True):
                for time, number in enumerate(wanted):
                    slots[place][time] = 0 if number == BLANK else frames[at[number]]

        def consume(frames: Any) -> None:
            self._memory.run_synchronised(lambda: scatter(self._memory.view(frames)))

        try:
            with catalogue.open(row) as (file, video):
                self._decoders.decode(file, video, numbers, consume)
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
        rows, firsts = np.array(clips).T
        batch = {
            "frames": slots if self._settings.transform is None else self._transformed(plan.step, slots, clips),
            "label": torch.from_numpy(self._catalogue.labels[rows]),
            "frame_num": torch.from_numpy(firsts.copy()),
            "path": list(map(self._catalogue.path, rows)),
        }
        return batch, faults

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

    def _transformed(self, step: int, slots: Any, clips: list[Clip]) -> Any:
        """DALI seeds a pipeline only as it is built. We build one every few steps, so a resume replays few."""
        transform, size = self._settings.transform, self._settings.batch_size
        assert transform is not None
        block, done = divmod(step, _STEPS_PER_SEED)
        if self._transform is None or not done:
            if self._transform is not None:
                self._transform.close()
            seed = shuffle.key_for(self._key, block) >> 2
            self._transform = pipelines.for_transform(transform, size, self._threads, self._memory.gpu, seed)
            for _ in range(done):
                self._run_transform(self._transform, [slots[0]] * size)
        result = self._run_transform(self._transform, list(slots))
        if len(shapes := list(dict.fromkeys(result.shape()))) > 1:
            other = self._name(clips[result.shape().index(shapes[1])])
            raise ValueError(
                f"After `transform`, {self._name(clips[0])} has the shape {shapes[0]}, and {other} {shapes[1]}. "
                "Pass `size`, or resize in `transform`."
            )
        return self._memory.copy(result.as_tensor())

    def _run_transform(self, pipeline: DaliPipeline, frames: list[Any]) -> Any:
        """DALI reads a tensor on torch's current stream. On the default one it would queue behind the model."""
        return self._memory.run_synchronised(lambda: pipeline.run(frames=frames))

    def _name(self, clip: Clip) -> str:
        return f"{self._catalogue.name(clip[0])}, from frame {clip[1]},"
