"""Real video files whose every frame is different, and a plain decode to hold ours against."""

import functools
import os
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from lightning_dataperf import DALIVideoDataModule
from lightning_dataperf.video.loading import decoding
from tests import support

QUICK = {
    "libvpx": {"deadline": "realtime", "cpu-used": "8"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
    "libx265": {"x265-params": "log-level=none:keyint=10:min-keyint=10:scenecut=0:pools=none:frame-threads=1"},
    "libx264": {"sc_threshold": "0"},
}


def picture(number, size, seed):
    """A texture that drifts."""
    texture = np.random.default_rng(seed).integers(0, 256, (32, 256, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    return np.ascontiguousarray(texture[number % 7 :, 2 * number :][: size[0], : size[1]])


def write(path, frames=40, codec="libvpx-vp9", size=(48, 64), *, rate=25, times=None, seed=0, rotation=None, **more):
    """`times` are in frames. `more` has `options`, `muxing`, `format`, `sound` or attributes of the codec."""
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    options, muxing, sound = (
        QUICK.get(codec, {}) | more.pop("options", {}),
        more.pop("muxing", {}),
        more.pop("sound", 0),
    )
    with av.open(str(path), "w", format=more.pop("format", None), container_options=muxing) as container:
        stream = container.add_stream(codec, rate, options=options)
        stream.codec_context.height, stream.codec_context.width = size
        pixels = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for name, value in {"pix_fmt": pixels, "gop_size": 10, "bit_rate": 300_000, "thread_count": 1, **more}.items():
            setattr(stream.codec_context, name, value)
        if rotation is not None:
            if not hasattr(type(stream), "set_display_rotation"):
                pytest.skip("Only PyAV 18 or later can write a rotation.")
            stream.set_display_rotation(*rotation)
        if sound:
            add_sound(container, sound)
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(picture(number, size, seed))
            frame.pts, frame.time_base = number if times is None else times[number], 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def add_sound(container, seconds):
    stream = container.add_stream("aac", 8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux([*stream.encode(frame), *stream.encode()])


def remux(source, path, skip=0, shift=0):
    """As `ffmpeg -c copy` does: without the first `skip` packets, and `shift` frames earlier."""
    with av.open(source) as old, av.open(path, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in [packet for packet in old.demux(video=0) if packet.size][skip:]:
            ticks = int(shift / (25 * packet.time_base))
            packet.pts, packet.dts, packet.stream = packet.pts - ticks, packet.dts - ticks, stream
            new.mux(packet)
    return os.path.abspath(path)


def plain(path):
    """Every frame in turn, with DALI's rounding of colours for the codecs that it decodes on a CPU."""
    with av.open(str(path), "r") as container:
        dali = container.streams.video[0].codec_context.name in ("vp8", "vp9", "mjpeg")
        exact = 0x2 | 0x2000 | 0x40000  # BILINEAR, FULL_CHR_H_INT and ACCURATE_RND.
        how = {"interpolation": exact} if dali else {}
        return np.stack([frame.to_ndarray(format="rgb24", **how) for frame in container.decode(video=0)])


@functools.cache
def _encoded(frames, seed):
    with tempfile.TemporaryDirectory() as folder:
        return Path(write(f"{folder}/video.mp4", frames, size=(16, 16), seed=seed)).read_bytes()


def videos(*lengths, folder="."):
    paths = [Path(folder, f"v{number}.mp4").absolute() for number in range(len(lengths))]
    for number, (path, frames) in enumerate(zip(paths, lengths, strict=True)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_encoded(frames, number % 3))
    return list(map(str, paths))


def file_list(rows, name="list.txt"):
    Path(name).write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return name


def module(*files, **options):
    return DALIVideoDataModule(*files, **{"sequence_length": 4, "batch_size": 4, "device": "cpu", **options})


def decode_with_dali(monkeypatch):
    """What a GPU does with H.264, DALI can do on a CPU with these codecs."""
    monkeypatch.setattr(decoding, "DALI_ON_CPU", decoding.CONVERTED_AS_DALI)


def names(batch):
    return [f"{Path(path).name}:{int(first)}" for path, first in zip(batch["path"], batch["frame_num"], strict=True)]


def clips(loader):
    return [names(batch) for batch in loader]


class Watcher(support.Recorder):
    def __init__(self):
        super().__init__()
        self.seen, self.evaluated = [], []

    def training_step(self, batch, batch_index):
        self.seen.append(names(batch))
        return self.weight.sum()

    def validation_step(self, batch, batch_index):
        self.evaluated.append(names(batch))
        self.log("score", 1.0, batch_size=len(batch["path"]), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_index):
        return names(batch)


def fit(data, *callbacks, resume=None, **options):
    model = Watcher()
    support.trainer(*callbacks, **{"num_sanity_val_steps": 0, **options}).fit(model, datamodule=data, ckpt_path=resume)
    return model
