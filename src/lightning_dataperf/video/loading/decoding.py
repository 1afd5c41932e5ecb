"""Decoding some frames of one video, upright and at their final size."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lightning_dataperf.util.log import logger, warn_fallback
from lightning_dataperf.video.input import bitstream
from lightning_dataperf.video.input.metadata import Access, Video
from lightning_dataperf.video.input.probe import BadVideo, video_stream
from lightning_dataperf.video.loading import colour, packets, pipelines, pyav
from lightning_dataperf.video.loading.pipelines import DaliPipeline, Size
from lightning_dataperf.video.loading.pixels import RgbConverter

DALI_ON_CPU = frozenset[str]()
"""It could decode VP8 and VP9 there, but PyAV gives the same pixels with no remuxing."""
DALI_ON_GPU = frozenset({"vp8", "vp9", "h264", "hevc", "av1", "mpeg4"})
"""DALI's documentation lists MJPEG too, and its source has that switched off."""
CONVERTED_AS_DALI = frozenset({"vp8", "vp9", "mjpeg"})
"""DALI's reader decodes these on a CPU, and we give its pixels wherever its BT.601 is right."""
_MAX_FAILURES = 8

Consumer = Callable[[Sequence[int], Any], None]
"""Takes frame numbers, and those frames as a DALI tensor or a list of arrays, which last only for the call."""


class _KeyframeRun(NamedTuple):
    """Frames that are decoded from one keyframe, with their timestamps and the packets from that keyframe on."""

    numbers: list[int]
    times: list[int]
    packets: list[Any]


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
        """Pass the frames with these ascending `numbers` to `consume`, in one call or several."""
        convert = RgbConverter(video, self._size, as_dali=video.codec in CONVERTED_AS_DALI)
        if video.access == Access.FROM_START:
            with video_stream(file) as stream, self._decoding:
                if not self._with_pyav(partial(pyav.by_count, stream, numbers), numbers, convert, None, consume):
                    raise BadVideo("is damaged")
            return
        timeline = video.timeline()
        with video_stream(file) as stream:
            runs = []
            for some in packets.runs(timeline, numbers):
                times = timeline.times[some].tolist()
                runs.append(_KeyframeRun(some, times, packets.needed(stream, timeline, times) or []))
            if all(run.packets for run in runs):
                with self._decoding:
                    if all(self._decode_run(stream, video, run, convert, consume) for run in runs):
                        return
        # Not every keyframe can be decoded from, as with intra refresh, and not every file can seek.
        with video_stream(file) as stream, self._decoding:
            whole = partial(
                pyav.by_time, stream, stream.container.demux(stream), timeline.times[list(numbers)].tolist()
            )
            if not self._with_pyav(whole, numbers, convert, None, consume):
                raise BadVideo("is damaged, or has changed since set-up")

    def close(self) -> None:
        while self._idle:
            for pipeline in self._idle.popitem()[1]:
                pipeline.close()

    def _decode_run(
        self, stream: Any, video: Video, run: _KeyframeRun, convert: RgbConverter, consume: Consumer
    ) -> bool:
        failure, matrix = None, None
        if self._suits_dali(stream, video, run):
            matrix = colour.correction(stream.codec_context.colorspace)
            convert = RgbConverter(video, self._size, as_dali=True, as_bt601=True)
            try:
                is_trusted = self._failures.get(video.codec, 0) < _MAX_FAILURES
                if is_trusted and self._with_dali(stream, video, run, matrix, consume):
                    return True
            except Exception as error:
                failure = error
        decode = partial(pyav.by_time, stream, run.packets, run.times)
        if decoded := self._with_pyav(decode, run.numbers, convert, matrix, consume):
            self._count_failure(video.codec, failure)
        return decoded

    def _suits_dali(self, stream: Any, video: Video, run: _KeyframeRun) -> bool:
        """DALI sets its decoder up once, from the header. Frames of another size or format would get stale pixels."""
        able = video.codec in self._codecs and video.access == Access.PACKETS
        return able and bitstream.match_header(run.packets, stream.codec_context, (video.height, video.width))

    def _with_dali(
        self, stream: Any, video: Video, run: _KeyframeRun, matrix: colour.Matrix | None, consume: Consumer
    ) -> bool:
        if (cut := packets.remuxed(stream, video, run.packets, run.times)) is None:
            return False
        data, numbers = np.frombuffer(cut[0], np.uint8), np.array(cut[1], np.int32)
        size = None if self._size == video.upright_size else self._size
        with self._run(video.turn, size, matrix, data=[data], numbers=[numbers]) as frames:
            if tuple(frames.shape()) != (len(numbers), *(self._size or video.upright_size), 3):
                return False
            consume(run.numbers, frames)
        self._failures.pop(video.codec, None)
        return True

    def _with_pyav(
        self,
        decode: Callable[[pyav.Take], bool],
        numbers: Sequence[int],
        convert: RgbConverter,
        matrix: colour.Matrix | None,
        consume: Consumer,
    ) -> bool:
        """Each frame goes straight into its batch, unless DALI must upload them or correct their colours."""
        if self._gpu is None and matrix is None:
            return decode(lambda place, frame: consume([numbers[place]], [convert(frame)]))
        frames = np.empty((len(numbers), *convert.upright_size, 3), np.uint8)
        if not decode(lambda place, frame: np.copyto(frames[place], convert(frame))):
            return False
        with self._run(0, None, matrix, frames=[frames]) as finished:
            consume(numbers, finished)
        return True

    @contextlib.contextmanager
    def _run(
        self, turn: int, size: Size | None, matrix: colour.Matrix | None, **inputs: list[np.ndarray]
    ) -> Iterator[Any]:
        """The output belongs to the pipeline, which no other thread gets until the block ends."""
        kind = ("data" in inputs, turn, size, matrix)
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
