"""Decoding some frames of one video, upright and at their final size."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from lightning_dataperf.util.log import logger, warn_fallback
from lightning_dataperf.video.input.metadata import Access, Video
from lightning_dataperf.video.input.probe import BadVideo, video_stream
from lightning_dataperf.video.loading import colour, packets, pipelines, pyav
from lightning_dataperf.video.loading.pipelines import DaliPipeline, Size

DALI_ON_CPU = frozenset({"vp8", "vp9", "mjpeg"})
DALI_ON_GPU = frozenset({"vp8", "vp9", "h264", "hevc", "av1", "mpeg4"})
"""DALI's documentation lists MJPEG too, and its source has that switched off."""
_MAX_FAILURES = 8

Consumer = Callable[[Any], None]
"""Takes a DALI tensor or a list of arrays, which last only for the call."""


class DecoderPool:
    """Decodes with DALI, else with PyAV. Any number of threads may read files, but only `count` decode at once."""

    def __init__(self, count: int, size: Size | None, gpu: int | None, failures: dict[str, int]) -> None:
        """`failures` counts, for each codec, the clips in a row that DALI failed on and PyAV did not."""
        self._size, self._gpu, self._failures = size, gpu, failures
        self._codecs = DALI_ON_CPU if gpu is None else DALI_ON_GPU
        self._decoding = threading.Semaphore(count)
        self._idle: defaultdict[object, list[DaliPipeline]] = defaultdict(list)
        """The pipelines that no thread is using, by their settings."""

    def decode(self, file: BinaryIO, video: Video, numbers: Sequence[int], consume: Consumer) -> None:
        """Pass the frames with these ascending `numbers` to `consume`."""
        as_dali = video.codec in DALI_ON_CPU | self._codecs
        if video.access == Access.FROM_START:
            with video_stream(file) as stream, self._decoding:
                self._finish(stream, video, pyav.by_count(stream, video, numbers, as_dali), consume)
            return
        timeline = video.timeline()
        wanted = timeline.times[list(numbers)].tolist()
        with video_stream(file) as stream:
            if (needed := packets.needed(stream, timeline, wanted)) is not None:
                with self._decoding:
                    failure = None
                    try:
                        if self._with_dali(stream, needed, video, wanted, consume):
                            return
                    except Exception as error:
                        failure = error
                    if frames := pyav.by_time(stream, needed, video, wanted, as_dali):
                        self._count_failure(video.codec, failure)
                        self._finish(stream, video, frames, consume)
                        return
        # Not every keyframe can be decoded from, as with intra refresh, and not every file can seek.
        with video_stream(file) as stream, self._decoding:
            if not (frames := pyav.by_time(stream, stream.container.demux(stream), video, wanted, as_dali)):
                raise BadVideo("is damaged, or has changed since set-up")
            self._finish(stream, video, frames, consume)

    def close(self) -> None:
        while self._idle:
            for pipeline in self._idle.popitem()[1]:
                pipeline.close()

    def _with_dali(self, stream: Any, needed: list[Any], video: Video, wanted: list[int], consume: Consumer) -> bool:
        able = video.codec in self._codecs and video.access == Access.PACKETS
        if not able or self._failures.get(video.codec, 0) >= _MAX_FAILURES:
            return False
        if (cut := packets.remuxed(stream, video, needed, wanted)) is None:
            return False
        data, numbers = np.frombuffer(cut[0], np.uint8), np.array(cut[1], np.int32)
        with self._run(video, self._matrix(stream, video), data=[data], numbers=[numbers]) as frames:
            if tuple(frames.shape()) != (len(wanted), *(self._size or video.upright_size), 3):
                return False  # The frame size changes within the video.
            consume(frames)
        self._failures.pop(video.codec, None)
        return True

    def _finish(self, stream: Any, video: Video, frames: list[np.ndarray], consume: Consumer) -> None:
        """PyAV's frames go through DALI only if they must be uploaded, corrected, rotated or resized."""
        matrix = self._matrix(stream, video)
        ready = self._gpu is None and not (video.turn or matrix) and self._size in (None, video.upright_size)
        with (
            contextlib.nullcontext(frames) if ready else self._run(video, matrix, frames=[np.stack(frames)]) as finished
        ):
            consume(finished)

    def _matrix(self, stream: Any, video: Video) -> colour.Matrix | None:
        return colour.correction(stream.codec_context.colorspace) if video.codec in self._codecs - DALI_ON_CPU else None

    @contextlib.contextmanager
    def _run(self, video: Video, matrix: colour.Matrix | None, **inputs: list[np.ndarray]) -> Iterator[Any]:
        """The output belongs to the pipeline, which no other thread gets until the block ends."""
        kind = ("data" in inputs, video.turn, None if self._size == video.upright_size else self._size, matrix)
        try:
            pipeline = self._idle[kind].pop()
        except IndexError:
            pipeline = pipelines.for_clips(*kind, self._gpu)
        try:
            yield pipeline.run(**inputs)[0]
        except BaseException:
            pipeline.close()  # After an error, a pipeline cannot run again.
            raise
        self._idle[kind].append(pipeline)

    def _count_failure(self, codec: str, failure: Exception | None) -> None:
        if failure is not None:
            logger.debug("DALI failed on a clip that PyAV decodes", exc_info=failure)
            self._failures[codec] = failures = self._failures.get(codec, 0) + 1
            if failures == _MAX_FAILURES:
                warn_fallback(f"DALI keeps failing on {codec}, so PyAV decodes it on the CPU", failure)
