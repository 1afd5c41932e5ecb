"""Some frames of one video, upright and at their final size."""

import contextlib
import logging
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from lightning_dataperf.util.log import logger, warn_fallback
from lightning_dataperf.video.input.container import BadVideo, video_stream
from lightning_dataperf.video.input.info import Access, Video
from lightning_dataperf.video.loading import graphs, packets, software
from lightning_dataperf.video.loading.graphs import Graph, Size

DALI_ON_GPU = software.DALI_ON_CPU | {"h264", "hevc", "av1", "mpeg4"}
_MOST_FAILURES = 8

Use = Callable[[Any], None]
"""Takes a DALI tensor or a list of arrays, which last only for the call."""


class Decoders:
    """Any number of threads may read files, while only `count` of them decode."""

    def __init__(self, count: int, size: Size | None, gpu: int | None, failures: dict[str, int]) -> None:
        """`failures` counts, for each codec, the clips in a row that DALI failed on and PyAV did not."""
        self._size, self._gpu, self._failures = size, gpu, failures
        self._seats: list[dict[tuple[object, ...], Graph]] = [{} for _ in range(count)]
        self._free: queue.SimpleQueue[dict[tuple[object, ...], Graph]] = queue.SimpleQueue()
        for seat in self._seats:
            self._free.put(seat)

    def decode(self, file: BinaryIO, video: Video, numbers: Sequence[int], use: Use) -> None:
        """`numbers` ascend."""
        if video.access == Access.FROM_START:
            with video_stream(file) as stream, self._seat() as seat:
                self._finish(seat, video, software.by_count(stream, video, numbers), use)
        else:
            self._decode_by_time(file, video, numbers, use)

    def close(self) -> None:
        for seat in self._seats:
            while seat:
                seat.popitem()[1].close()

    def _decode_by_time(self, file: BinaryIO, video: Video, numbers: Sequence[int], use: Use) -> None:
        timeline = video.timeline()
        wanted = timeline.times[list(numbers)].tolist()
        with video_stream(file) as stream:
            if (needed := packets.needed(stream, timeline, wanted)) is not None:
                with self._seat() as seat:
                    failure = None
                    try:
                        if self._with_dali(seat, stream, needed, video, wanted, use):
                            return
                    except Exception as error:
                        failure = error
                    if frames := software.by_time(stream, needed, video, wanted):
                        self._note(video.codec, failure)
                        self._finish(seat, video, frames, use)
                        return
        # Not every keyframe can be decoded from, as with intra refresh, and not every file can seek.
        with video_stream(file) as stream, self._seat() as seat:
            if not (frames := software.by_time(stream, stream.container.demux(stream), video, wanted)):
                raise BadVideo("is damaged, or has changed since set-up")
            self._finish(seat, video, frames, use)

    def _with_dali(
        self, seat: dict[Any, Graph], stream: Any, needed: list[Any], video: Video, wanted: list[int], use: Use
    ) -> bool:
        able = video.codec in (software.DALI_ON_CPU if self._gpu is None else DALI_ON_GPU)
        if not able or video.access != Access.PACKETS or self._failures.get(video.codec, 0) >= _MOST_FAILURES:
            return False
        if (cut := packets.remuxed(stream, video, needed, wanted)) is None:
            return False
        data, numbers = np.frombuffer(cut[0], np.uint8), np.array(cut[1], np.int32)
        frames = self._run(seat, video, data=[data], numbers=[numbers])
        if tuple(frames.shape()) != (len(wanted), *(self._size or video.upright_size), 3):
            return False  # Its size changes along the way.
        use(frames)
        self._failures.pop(video.codec, None)
        return True

    def _finish(self, seat: dict[Any, Graph], video: Video, frames: list[np.ndarray], use: Use) -> None:
        ready = self._gpu is None and not video.turn and self._size in (None, video.upright_size)
        use(frames if ready else self._run(seat, video, frames=[np.stack(frames)]))

    def _run(self, seat: dict[Any, Graph], video: Video, **inputs: list[np.ndarray]) -> Any:
        kind = ("data" in inputs, video.turn, None if self._size == video.upright_size else self._size)
        graph = seat.pop(kind, None) or graphs.for_clips(*kind, self._gpu)
        try:
            frames = graph.run(**inputs)[0]
        except BaseException:
            graph.close()  # After an error, a pipeline is of no more use.
            raise
        seat[kind] = graph
        return frames

    def _note(self, codec: str, failure: Exception | None) -> None:
        if failure is not None:
            logger.log(logging.DEBUG, "DALI failed on a clip that PyAV decodes", exc_info=failure)
            self._failures[codec] = failures = self._failures.get(codec, 0) + 1
            if failures == _MOST_FAILURES:
                warn_fallback(f"DALI keeps failing on {codec}, so PyAV decodes it on the CPU", failure)

    @contextlib.contextmanager
    def _seat(self) -> Iterator[dict[Any, Graph]]:
        seat = self._free.get()
        try:
            yield seat
        finally:
            self._free.put(seat)
