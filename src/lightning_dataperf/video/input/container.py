"""Opening a video with PyAV."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from lightning_dataperf.video.input import layout


class BadVideo(Exception):
    """Its message follows the file's name."""


@contextlib.contextmanager
def video_stream(file: BinaryIO) -> Iterator[Any]:
    """The file's first video stream, from its start. The file is opened once, since on remote storage that is slow."""
    import av

    file.seek(0)
    options = {"protocol_whitelist": "file"}  # A playlist must not send us to the network.
    if layout.has_full_header(file.read(8)):
        options["codec_whitelist"] = "none"  # FFmpeg would decode a frame just to describe it: ten times the work.
    file.seek(0)
    with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
        moving = [each for each in container.streams.video if not each.disposition & av.stream.Disposition.attached_pic]
        if not moving:
            raise BadVideo("has only audio" if container.streams.audio else "has no video")
        if moving[0].codec_context is None:
            raise BadVideo("has a codec that FFmpeg cannot decode")
        moving[0].codec_context.thread_count = 1  # Clips are the parallelism.
        yield moving[0]


def reason(error: Exception) -> str:
    if isinstance(error, BadVideo):
        return str(error)
    return f"cannot be read ({getattr(error, 'strerror', None) or error})"
